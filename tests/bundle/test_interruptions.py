"""A folder holds a whole bundle after a kill at any point, and while several processes use it."""

import errno
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.bundles import contents, printed_rows, program, shell, token_model, token_stream
from support.programs import FILES, STREAM

import glowbridge
from glowbridge import pipeline
from glowbridge.bundle.folder import open_locked, read_manifest, write_files
from glowbridge.core.errors import BundleError
from glowbridge.options import ModelOptions
from glowbridge.tools.inspect import inspect_path

KILLER = Path(__file__).with_name("killer.py")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The old bundle has a file that the new one lacks, and lies beside a file of the user's."""
    root = tmp_path_factory.mktemp("bundles")
    glowbridge.compile(token_model(0), output=root / "old", name="net", quantize="weights")
    glowbridge.compile(token_model(1), output=root / "new", name="net", verify=False)
    for folder in ("old", "new"):
        (root / folder / "notes.txt").write_text("mine")
    return root


def killed(start, results, *new):
    shell(sys.executable, KILLER, start, results, *new)
    return sorted(results.iterdir(), key=lambda folder: int(folder.name))


@pytest.fixture(scope="module")
def interrupted(root):
    return killed(root / "old", root / "killed", root / "new")


def copy(folder, place):
    return shutil.copytree(folder, place, symlinks=True)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@pytest.fixture
def half_written(root, interrupted, tmp_path):
    """Some of the new files have arrived."""
    new = contents(root / "new")
    partial = [
        f for f in interrupted if visible(f).items() < new.items() and (f / "net.h").exists()
    ]
    return copy(partial[len(partial) // 2], tmp_path / "out")


def test_after_any_kill_the_next_reader_finds_the_old_bundle_or_the_new(
    root, interrupted, tmp_path
):
    old, new = contents(root / "old"), contents(root / "new")
    assert len(interrupted) > 4 * len(new)
    outcomes = []
    for folder in interrupted:
        left = visible(folder).items()
        assert left <= old.items() or left <= new.items(), folder.name
        folder = copy(folder, tmp_path / folder.name)
        read_manifest(folder)
        outcomes.append([old, new].index(contents(folder)))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_after_any_kill_the_next_writer_leaves_only_its_bundle(root, interrupted, tmp_path):
    new = contents(root / "new")
    files = {name: data for name, data in new.items() if name != "notes.txt"}
    for folder in interrupted:
        folder = copy(folder, tmp_path / folder.name)
        write_files(files, folder)
        assert contents(folder) == new, folder.name


def test_a_killed_first_write_leaves_nothing_or_the_bundle(root, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "notes.txt").write_text("mine")
    for folder in killed(tmp_path / "empty", tmp_path / "killed", root / "new"):
        try:
            read_manifest(folder)
        except BundleError as error:
            assert "holds no bundle" in str(error)
            assert contents(folder) == {"notes.txt": b"mine"}
        else:
            assert contents(folder) == contents(root / "new")


@pytest.mark.slow
def test_restoring_can_be_killed_too(root, half_written, tmp_path):
    folders = killed(half_written, tmp_path / "killed")
    assert len(folders) > len(contents(root / "old"))
    for folder in folders:
        read_manifest(folder)
        assert contents(folder) == contents(root / "old"), folder.name


@pytest.mark.parametrize(
    "command",
    [glowbridge.load, pipeline.verify_existing_bundle, lambda f: inspect_path(f, ModelOptions())],
    ids=["load", "verify", "inspect"],
)
def test_every_command_restores_the_folder(root, half_written, command):
    command(half_written)
    assert contents(half_written) == contents(root / "old")


def test_restoring_keeps_what_the_user_wrote_after_the_kill(root, half_written):
    mine = {"net.h": b"// over a new file", "net.o": b"where none had arrived"}
    for name, data in mine.items():
        (half_written / name).write_bytes(data)
    read_manifest(half_written)
    assert {name: (half_written / name).read_bytes() for name in mine} == mine


def test_a_build_of_a_half_written_folder_fails_or_is_right(root, interrupted, tmp_path):
    (tmp_path / "main.cpp").write_text(STREAM)
    command = [program("g++"), "-I", "out", "main.cpp", *FILES]
    states = {frozenset(visible(folder).items()): folder for folder in interrupted}
    built = 0
    for folder in states.values():
        if not all((folder / Path(source).name).exists() for source in FILES):
            continue
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        copy(folder, tmp_path / "out")
        if subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 0:
            is_new = visible(folder)["net.o"] == (root / "new" / "net.o").read_bytes()
            expected = token_stream([3, 7], seed=int(is_new))
            np.testing.assert_allclose(printed_rows(shell(tmp_path / "a.out")), expected, atol=0.02)
            built += 1
    assert built >= 2


@pytest.fixture
def read_only(monkeypatch):
    """Permissions don't hold for root, so each call that would change a folder fails."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for method in ("mkdir", "rename", "unlink"):
        monkeypatch.setattr(Path, method, refuse)


def test_loading_changes_nothing_in_the_folder(root):
    before = (root / "old").stat().st_mtime_ns
    glowbridge.load(root / "old")
    assert (root / "old").stat().st_mtime_ns == before


def test_a_half_written_folder_that_is_read_only_is_explained(half_written, read_only):
    with pytest.raises(BundleError, match=r"was interrupted.*Read-only file system"):
        glowbridge.load(half_written)


def test_a_writer_waits_for_a_reader(root, tmp_path):
    folder, new = copy(root / "old", tmp_path / "out"), contents(root / "new")
    with ThreadPoolExecutor() as pool:
        with open_locked(folder):
            writing = pool.submit(write_files, new, folder)
            with pytest.raises(TimeoutError):
                writing.result(timeout=0.3)
            assert contents(folder) == contents(root / "old")
        writing.result()
    assert contents(folder) == new


@pytest.mark.slow
def test_readers_see_whole_bundles_while_processes_write(root, tmp_path):
    script = """if True:
        import sys, time
        from pathlib import Path
        from glowbridge.bundle.folder import read_files, read_manifest, write_files
        source, folder, stop = map(Path, sys.argv[1:])
        files = read_files(source, read_manifest(source))
        write_files(files, folder)
        print("started", flush=True)
        while not stop.exists():
            write_files(files, folder)
            time.sleep(0.01)
    """
    folder, stop, sources = tmp_path / "out", tmp_path / "stop", [tmp_path / n for n in "ab"]
    for seed, source in enumerate(sources):
        glowbridge.compile(token_model(seed), output=source, name="net", verify=False)
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", script, source, folder, stop], stdout=subprocess.PIPE
        )
        for source in sources
    ]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        for _ in range(4):
            y = glowbridge.load(folder).run(token=np.array([[3]]))["y"].ravel()
            assert any(np.allclose(y, token_stream([3], seed), atol=1e-5) for seed in (0, 1))
        assert pipeline.verify_existing_bundle(folder).status == "passed"
    finally:
        stop.touch()
        for writer in writers:
            writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0]
    assert contents(folder) in map(contents, sources)

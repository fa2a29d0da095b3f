"""Changes several files in a folder together or not at all."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def replace_files(folder: Path, files: Mapping[str, bytes], remove: Sequence[str]) -> None:
    """Write `files` and delete `remove`. Any exception leaves the file system as it was."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Inside the folder, so that every move is a rename within one file system.
        with TemporaryDirectory(prefix=".glowbridge-", dir=folder) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            for name, contents in files.items():
                (new / name).write_bytes(contents)
            _swap(folder, new, old, list(files), remove)
    except BaseException:
        for path in created:
            with suppress(OSError):
                path.rmdir()
        raise


def _swap(folder: Path, new: Path, old: Path, write: Sequence[str], remove: Sequence[str]) -> None:
    # All the old files leave before any new one arrives, so even a killed process mixes none.
    try:
        for name in (*write, *remove):
            with suppress(FileNotFoundError):
                (folder / name).rename(old / name)
        for name in write:
            (new / name).rename(folder / name)
    except BaseException:
        for name in write:
            if not (new / name).exists():
                (folder / name).unlink()
        for path in list(old.iterdir()):
            path.rename(folder / path.name)
        raise

"""The manual's worked examples, run from the text of their pages."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.backend import HOST
from support.bundles import program, shell
from support.open_models import parsed

import glowbridge
from glowbridge.backends.builtin.lower.rules.layer import RULES

ROOT = Path(__file__).parents[2]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def test_the_contributors_operator_passes_its_test(monkeypatch):
    # This removes any rule for Det, and afterwards restores the table as it was.
    monkeypatch.setitem(RULES, "Det", None)
    del RULES["Det"]
    names = {}
    for source in code_blocks("CONTRIBUTING.md", "python"):
        exec(source, names)
    names["test_determinants"](HOST)


@pytest.mark.slow
def test_the_program_with_a_length_prints_a_score_for_each_token(tmp_path):
    table = np.random.default_rng(0).random((100, 9), np.float32)
    text = (
        "net (int64[1, seq] tokens) => (float[1, seq, 9] scores) {scores = Gather(table, tokens)}"
    )
    glowbridge.compile(parsed(text, table=table), output=tmp_path, dim="seq=1..256", name="net")
    (tmp_path / "main.cpp").write_text(*code_blocks("docs/lengths.md", "cpp"))
    shell(program("g++"), "main.cpp", "net.cpp", "net.weights.cpp", "net.o", cwd=tmp_path)
    printed = [*map(float, shell(tmp_path / "a.out").split())]
    np.testing.assert_allclose(printed, table[[5, 81, 2], 0], atol=1e-6)


def test_the_cpp_tutorial_prints_what_it_shows(tmp_path):
    page, out = "docs/tutorials/cpp-program.md", tmp_path / "build" / "net"
    model = ROOT / "models" / "char_lstm" / "char_lstm.onnx"
    glowbridge.compile(model, output=out, name="net", verify=False)
    [source] = code_blocks(page, "cpp")
    (tmp_path / "main.cpp").write_text(source)
    build, run, expected = code_blocks(page, "console")[-1].splitlines()
    _, compiler, *arguments = build.split()
    shell(program(compiler), *arguments, cwd=tmp_path)
    assert shell(tmp_path / run.removeprefix("$ ")).strip() == expected


@pytest.mark.slow
def test_the_audio_tutorial_prints_what_it_shows(tmp_path):
    pytest.importorskip("torch")
    page = "docs/tutorials/audio.md"
    sources = [*code_blocks(page, "python"), *code_blocks(page, "cpp")]
    for name, source in zip(("pedal.py", "train.py", "main.cpp"), sources, strict=True):
        (tmp_path / name).write_text(source)
    for session in "".join(code_blocks(page, "console")).split("$ ")[1:]:
        line, *shown = session.splitlines()
        name, *arguments = line.split()
        tool = Path(sys.executable).with_name(name) if name in ("python", "glowbridge") else name
        printed = shell(program(name) if name == "g++" else tool, *arguments, cwd=tmp_path)
        assert {*shown} - {"..."} <= {*printed.splitlines()}

"""The manual's worked examples, run from the text of their pages."""

import re
from pathlib import Path

from support.backend import HOST
from support.bundles import program, shell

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

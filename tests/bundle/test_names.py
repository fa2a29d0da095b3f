"""A bundle's name is a valid identifier that clashes with nothing in C, C++, CMake or Python."""

import random
import re

import pytest
from support.bundles import program, shell

from glowbridge.targets.identifiers import bundle_name

HEADERS = """assert complex ctype dirent dlfcn errno fcntl fenv inttypes limits locale math pthread
signal stddef stdint stdio stdlib string strings sys/mman sys/socket sys/stat time unistd wchar"""
INCLUDES = "".join(f"#include <{header}.h>\n" for header in HEADERS.split())


@pytest.mark.parametrize(
    "name",
    ["net", "model", "m", "Net", "silero_vad", "resnet18", "a__b", "swin_t", "group", "leaf"],
)
def test_a_clean_name_is_kept(name):
    assert bundle_name(name) == name


@pytest.mark.parametrize(
    "name",
    """main exp class int y0 index std gb glow Glow glowbridge lambda None _Net __net math features
    stdint Python all clean install test linux errno size_t FILE digit step
    gamma environ loc1 xdr_int uint""".split(),  # noqa: SIM905
)
def test_a_name_that_clashes_is_changed(name):
    assert bundle_name(name) != name


def test_names_stay_recognizable():
    texts = ["2-layer.v1", "main", "café", "模型", ""]
    expected = ["model_2_layer_v1", "main_model", "cafe", "model", "model"]
    assert [bundle_name(text) for text in texts] == expected


def test_any_text_gives_a_short_identifier_that_is_kept_next_time():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices("ab_-. 9é模/Py\n", k=draw.choice([1, 3, 8, 300])))
        name = bundle_name(text)
        assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,69}", name)
        assert bundle_name(name) == name


def test_long_names_that_differ_at_the_end_stay_distinct():
    assert bundle_name("a" * 300 + "1") != bundle_name("a" * 300 + "2")


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_no_lower_case_word_of_the_c_library_clashes_once_it_is_a_name(tmp_path, every):
    compiler, source = program("g++"), tmp_path / "names.cpp"
    source.write_text(INCLUDES)
    words = set(re.findall(r"\b[a-z][a-z0-9]+\b", shell(compiler, "-E", "-dD", source)))
    assert len(words) > 1000
    names = sorted({bundle_name(word) for word in sorted(words)[::every]})
    declarations = (f'extern "C" int {name}(uint8_t *, uint8_t *, uint8_t *);\n' for name in names)
    source.write_text(INCLUDES + "".join(declarations))
    shell(compiler, "-fsyntax-only", "-Werror", source)

"""Shared libraries whose bundles have one name each run their own."""

import io
import json
import sys

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from support.bundles import WARNINGS, printed_rows, program, shell, token_model, token_stream
from support.programs import FILES
from support.text_models import language_model

import glowbridge
from glowbridge.backends.glow.entry_point import finish_object
from glowbridge.bundle.state import lay_out_state
from glowbridge.graph.network import State
from glowbridge.options import BuildOptions
from glowbridge.targets import TARGETS, resolve_target
from glowbridge.targets.symbols import versioned
from glowbridge.targets.toolchain import compile_object

# Nothing is inlined at -O0, and the library's own templates are instantiated on the bundle's types.
PLUGIN = r"""
#include <cstdio>
#include <initializer_list>
#include <memory>
#include "net.hpp"
struct Holder { net_bundle::Model model; };
extern "C" void ENTRY() {
  const auto storage = std::make_unique<net_bundle::Storage>();
  Holder holder{*std::make_unique<net_bundle::Model>(*storage)};
  for (int token : {3, 7}) {
    holder.model.token()[0] = token;
    holder.model.step(STEP);
    for (size_t i = 0; i < 4; ++i) std::printf("%.9g ", static_cast<double>(holder.model.y()[i]));
  }
}
"""
TEXT_PLUGIN = r"""
#include <cstdio>
#include "net.text.hpp"
static net_bundle::Storage storage;
extern "C" void ENTRY() {
  net_bundle::Text text(storage);
  int32_t ids[2];
  size_t count = 0;
  text.encode("ab", 2, ids, 2, count);
  char output[32];
  text.generate("ab", 2, text.decoding(), output, 6);
  std::printf("%d %d %s\n", ids[0], ids[1], output);
}
"""
HOST = 'extern "C" void first(), second();\nint main() { first(); second(); }\n'
NAMES = ("first", "second")


def run_both(root):
    (root / "host.cpp").write_text(HOST)
    libraries = [next(root.rglob(f"lib{name}.so")) for name in NAMES]
    folders = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    shell(program("g++"), "host.cpp", *libraries, *folders, cwd=root)
    return shell(root / "a.out")


def build_by_hand(root, compiler, source, files):
    for name, step in zip(NAMES, ("", "1"), strict=True):
        (root / name / "plugin.cpp").write_text(source)
        flags = ["-std=c++17", "-shared", "-fPIC", f"-DENTRY={name}", f"-DSTEP={step}", *WARNINGS]
        output = ["-o", f"lib{name}.so"]
        shell(
            program(compiler), *flags, "-I", "out", "plugin.cpp", *files, *output, cwd=root / name
        )


def compile_both(root, **flags):
    """Their layouts differ as well as their weights."""
    for seed, name in enumerate(NAMES):
        model = token_model(seed, length=1 + 40 * seed)
        glowbridge.compile(model, output=root / name / "out", name="net", verify=False, **flags)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    compile_both(root := tmp_path_factory.mktemp("pair"))
    return root


def assert_each_is_right(printed):
    expected = np.concatenate([token_stream([3, 7], seed) for seed in (0, 1)])
    np.testing.assert_allclose(printed_rows(printed), expected, atol=1e-5)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_built_by_hand(pair, compiler):
    build_by_hand(pair, compiler, PLUGIN, FILES)
    assert_each_is_right(run_both(pair))
    exported = shell(program("nm"), "-D", "--defined-only", pair / "first/libfirst.so").split()
    assert "first" in exported and not [name for name in exported if name.startswith("net")]


def test_built_from_emitted_source(tmp_path):
    compile_both(tmp_path, emit_source=True)
    build_by_hand(tmp_path, "g++", PLUGIN, [*FILES[:2], "out/net.layers.cpp"])
    assert_each_is_right(run_both(tmp_path))


def test_built_with_cmake(tmp_path):
    compile_both(tmp_path)
    for name, step in zip(NAMES, ("", "1"), strict=True):
        (tmp_path / name / "plugin.cpp").write_text(PLUGIN)
        (tmp_path / name / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.18)\nproject(plugin CXX)\nadd_subdirectory(out)\n"
            f"add_library({name} SHARED plugin.cpp)\ntarget_link_libraries({name} PRIVATE net)\n"
            f"target_compile_definitions({name} PRIVATE ENTRY={name} STEP={step})\n"
        )
        shell(program("cmake"), "-S", ".", "-B", "build", cwd=tmp_path / name)
        shell(program("cmake"), "--build", "build", cwd=tmp_path / name)
    assert_each_is_right(run_both(tmp_path))


def test_one_model_with_two_tokenizers(tmp_path):
    expected = ""
    for name, letters in zip(NAMES, ("abcdefghijk", "kjihgfedcba"), strict=True):
        (tmp_path / "letters.json").write_text(json.dumps(list(letters)))
        flags = {"name": "net", "tokenizer": tmp_path / "letters.json", "verify": False}
        flags["shape"] = "tokens=1x1"
        bundle = glowbridge.compile(language_model(11), output=tmp_path / name / "out", **flags)
        expected += f"{letters.index('a')} {letters.index('b')} {bundle.generate('ab', 5)}\n"
    build_by_hand(
        tmp_path, "g++", TEXT_PLUGIN, [*FILES, "out/net.text.cpp", "out/net.tokenizer.cpp"]
    )
    assert run_both(tmp_path) == expected


@pytest.mark.slow
def test_pybind11_modules_that_are_loaded_globally(pair):
    for name in NAMES:
        options = ["-S", "out", "-B", "module", f"-DPython_EXECUTABLE={sys.executable}"]
        shell(program("cmake"), *options, cwd=pair / name)
        shell(program("cmake"), "--build", "module", "--target", "net_module", cwd=pair / name)
    script = """if True:
        import os, sys, numpy as np
        sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
        import first.module.net_module, second.module.net_module
        for package in (first, second):
            model = package.module.net_module.Model()
            for token in (3, 7):
                print(*model.step(token=np.array([[token]]))["y"].flat)
    """
    assert_each_is_right(shell(sys.executable, "-c", script, cwd=pair))


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
@pytest.mark.parametrize("inner", ["net", "glowbridge_net"])
def test_an_object_from_another_compiler_is_hidden_and_gets_the_linked_name(
    tmp_path, target, inner
):
    """What the Glow back end does to the object that Glow wrote, with and without a wrapper."""
    target = resolve_target("host") if target == "host" else TARGETS[target]
    source = f'extern "C" int kernel() {{ return 0; }}\nextern "C" int {inner}() {{ return 1; }}'
    (tmp_path / "bundle.cpp").write_text(source)
    compile_object(tmp_path / "bundle.cpp", tmp_path / "bundle.o", target, [])
    state, _ = lay_out_state([State("h", "h_out", np.ones(2, np.float32))], {"h": 0}, b"", 8)
    build = BuildOptions("net", target)
    code = finish_object(tmp_path / "bundle.o", inner, [], None, state, build)
    table = ELFFile(io.BytesIO(code)).get_section_by_name(".symtab")
    defined = {s.name: s.entry for s in table.iter_symbols() if s["st_shndx"] != "SHN_UNDEF"}
    for name in ("net", "kernel", inner, versioned("net")):
        assert defined[name]["st_other"]["visibility"] == "STV_HIDDEN"
    for key in ("st_value", "st_info", "st_shndx"):
        assert defined[versioned("net")][key] == defined["net"][key]

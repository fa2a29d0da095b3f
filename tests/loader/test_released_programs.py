"""The programs in the manual of 0.1.0 build with its own commands, and give the right results.

Each is as the manual printed it. A fragment has only been given a `main` and something to print.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest
from elftools.elf.elffile import ELFFile
from support.bundles import program, shell, token_model, token_stream
from support.graphs import noise, run
from support.programs import PROJECT, place
from support.small_models import model_of, node

import glowbridge
from glowbridge.bundle.folder import read_manifest
from glowbridge.runtime import why_not_runnable

CHAR_LSTM = Path(__file__).parents[2] / "models" / "char_lstm"
BY_HAND = "g++ -I out main.cpp out/net.cpp out/net.weights.cpp out/net.o"

CPP = r"""
#include <cstdio>
#include "net.hpp"

static net_bundle::Storage storage;  // can be large, so not on the stack

int main() {
  if (!net_bundle::Model::supported()) return 1;
  net_bundle::Model model(storage);
  model.reset();
  for (int token = 0; token < 3; ++token) {
    model.token()[0] = token;
    if (model.step() != GLOW_SUCCESS) return 1;
    std::printf("%f\n", model.logits()[0]);
  }
}
"""

README = r"""
#include <cstdio>
#include "net.hpp"   // CMake: add_subdirectory(out), then link to `net`

template <class Logits>
void use(Logits logits) { std::printf("%f\n", logits[0]); }

int main() {
  static net_bundle::Storage storage;
  net_bundle::Model model(storage);
  model.reset();
  model.token()[0] = 0;   // accessors are named after the model's tensors
  if (model.step() == GLOW_SUCCESS) use(model.logits());
}
"""

FROM_A_FILE = CPP.replace(
    "  net_bundle::Model model(storage);\n",
    """  std::FILE *const file = std::fopen("out/net.weights.bin", "rb");
  alignas(NET_MEM_ALIGN) static uint8_t weights[NET_CONSTANT_MEM_SIZE];

  const size_t size = std::fread(weights, 1, sizeof weights, file);  // net.weights.bin
  if (!net_bundle::Model::check_weights(weights, size)) return 1;
  net_bundle::Model model(storage, weights);
""",
)

C = r"""
#include <stdio.h>
#include "net.h"

GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t weights[NET_CONSTANT_MEM_SIZE] = {
#include "net.weights.txt"
};
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t tensors[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(NET_MEM_ALIGN) static uint8_t activations[NET_ACTIVATIONS_MEM_SIZE];

int main(void) {
  net_reset(weights, tensors);
  *(int64_t *)GLOW_GET_ADDR(tensors, NET_token) = 0;
  const int status = net_step(weights, tensors, activations);
  printf("%f\n", *(float *)GLOW_GET_ADDR(tensors, NET_logits));
  return status;
}
"""

SHARING = r"""
#include <algorithm>
#include <cstdio>
#include "kws.hpp"
#include "vad.hpp"

alignas(64) static uint8_t shared[std::max(VAD_ACTIVATIONS_MEM_SIZE, KWS_ACTIVATIONS_MEM_SIZE)];
alignas(64) static uint8_t vad_tensors[VAD_MUTABLE_MEM_SIZE], kws_tensors[KWS_MUTABLE_MEM_SIZE];

int main() {
  vad_bundle::Model vad(vad_linked_weights, vad_tensors, shared);
  kws_bundle::Model kws(kws_linked_weights, kws_tensors, shared);
  vad.reset();
  kws.reset();
  if (vad.step() != GLOW_SUCCESS || kws.step() != GLOW_SUCCESS) return 1;
  std::printf("%f %f\n", vad.logits()[0], kws.logits()[0]);
}
"""

QUANTIZED = r"""
#include <cstdio>
#include "net.hpp"

static net_bundle::Storage storage;

int main() {
  const float pixels[] = {0.5f, -0.25f, 1.0f, 0.0f};
  net_bundle::Model model(storage);
  model.image().quantize(pixels);
  model.run();
  const float first = model.scores().real(0);
  std::printf("%f\n", first);
}
"""

TEXT = r"""
#include <cstdio>
#include "net.text.hpp"

static net_bundle::Storage storage;

int main() {
  net_bundle::Text text(storage);
  glowbridge_decoding how = text.decoding();  // greedy, 64 tokens
  how.temperature = 0.8f;
  return text.generate("Each ", 5, how, [](const char *character, size_t size) {
    std::fwrite(character, 1, size, stdout);
    return 0;  // anything else stops
  });
}
"""


def model(seed=0, length=1):
    made = token_model(seed, length)
    made.graph.node[-1].output[0] = made.graph.output[0].name = "logits"
    return made


def sh(line, root):
    """Run a line of the manual, with this Python's commands first on PATH."""
    program("g++")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return shell("sh", "-c", line, cwd=root, env=os.environ | {"PATH": path})


def with_cmake(root, project=PROJECT, options=""):
    (root / "CMakeLists.txt").write_text(project)
    sh(f"cmake -B build {options} && cmake --build build", root)
    return sh("build/app", root)


def assert_scores(printed, count):
    expected = token_stream([0, 1, 2])[:count, 0]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return glowbridge.compile(model(), output=tmp_path_factory.mktemp("out"), name="net").path


@pytest.mark.parametrize(
    "extra",
    [
        "",
        "-std=c++11 -fno-exceptions -fno-rtti",
        """-ffile-prefix-map=out=x -DGLOWBRIDGE_WEIGHTS_FILE='"out/net.weights.bin"'""",
        """-DGLOWBRIDGE_WEIGHTS_SECTION='".external_flash"'""",
    ],
)
def test_cpp_by_hand(bundle, tmp_path, extra):
    place(bundle, tmp_path, main_cpp=CPP)
    assert_scores(sh(f"{BY_HAND} {extra} && ./a.out", tmp_path), 3)


def test_the_readme_with_cmake_and_weights_in_flash(bundle, tmp_path):
    place(bundle, tmp_path, main_cpp=README)
    project = PROJECT.replace("add_sub", "set(net_WEIGHTS_SECTION .external_flash)\nadd_sub")
    assert_scores(with_cmake(tmp_path, project), 1)
    with (tmp_path / "build/app").open("rb") as app:
        section = ELFFile(app).get_section_by_name(".external_flash")
        assert section.data() == (bundle / "net.weights.bin").read_bytes()


def test_weights_from_a_file_are_not_linked(bundle, tmp_path):
    place(bundle, tmp_path, main_cpp=FROM_A_FILE)
    assert_scores(with_cmake(tmp_path), 3)
    assert (bundle / "net.weights.bin").read_bytes() not in (tmp_path / "build/app").read_bytes()
    assert_scores(sh("g++ -I out main.cpp out/net.cpp out/net.o && ./a.out", tmp_path), 3)


def test_c(bundle, tmp_path):
    place(bundle, tmp_path, main_c=C)
    line = "gcc -I out main.c out/net.cpp out/net.o -lm"
    assert_scores(sh(f"{line} && ./a.out", tmp_path), 1)
    (tmp_path / "main.c").write_text(C.replace("(weights,", "((uint8_t *)net_linked_weights,"))
    assert_scores(sh(f"{line} out/net.weights.cpp && ./a.out", tmp_path), 1)


def test_short_steps(tmp_path):
    glowbridge.compile(model(length=4), output=tmp_path / "out", name="net", verify=False)
    (tmp_path / "main.cpp").write_text(CPP.replace("step()", "step(1)"))
    assert_scores(sh(f"{BY_HAND} && ./a.out", tmp_path), 3)
    short = "net_step_n(weights, tensors, activations, 1)"
    (tmp_path / "main.c").write_text(C.replace("net_step(weights, tensors, activations)", short))
    assert_scores(sh("gcc -I out main.c out/net.cpp out/net.o -lm && ./a.out", tmp_path), 1)


def test_quantized_inputs_and_outputs(tmp_path):
    nodes = [node("MatMul", ["image", "w"], ["scores"])]
    dense = model_of(nodes, {"image": [1, 4]}, {"scores": [1, 3]}, {"w": noise(4, 3)})
    flags = {"quantize": "int8", "calibration": {"image": noise(64, 1, 4)}, "int8_io": True}
    glowbridge.compile(dense, output=tmp_path / "out", name="net", verify=False, **flags)
    (tmp_path / "main.cpp").write_text(QUANTIZED)
    expected = run(dense, {"image": np.float32([[0.5, -0.25, 1, 0]])})["scores"][0, 0]
    assert float(sh(f"{BY_HAND} && ./a.out", tmp_path)) == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_compiling_the_model_from_cmake(tmp_path):
    where = {"location": "model.onnx.data", "size_threshold": 0}
    onnx.save(model(), tmp_path / "model.onnx", save_as_external_data=True, **where)
    (tmp_path / "main.cpp").write_text(CPP)
    lines = """find_package(glowbridge CONFIG REQUIRED)
glowbridge_add_bundle(net model.onnx --optimize size DEPENDS model.onnx.data)"""
    project = PROJECT.replace("add_subdirectory(out)", lines)
    assert_scores(with_cmake(tmp_path, project, '-Dglowbridge_DIR="$(glowbridge --cmake-dir)"'), 3)


def test_source_in_place_of_the_object(tmp_path):
    glowbridge.compile(model(), output=tmp_path / "out", name="net", emit_source=True, verify=False)
    (tmp_path / "main.cpp").write_text(CPP)
    assert_scores(with_cmake(tmp_path), 3)


def test_sharing_one_buffer(tmp_path):
    for seed, name in enumerate(("vad", "kws")):
        glowbridge.compile(model(seed), output=tmp_path / "out", name=name, verify=False)
    (tmp_path / "main.cpp").write_text(SHARING)
    printed = with_cmake(tmp_path, PROJECT.replace("PRIVATE net", "PRIVATE vad kws"))
    expected = [token_stream([0], seed)[0, 0] for seed in (0, 1)]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


@pytest.mark.slow
def test_the_pybind11_module(bundle, tmp_path):
    place(bundle, tmp_path)
    sh("cmake -S out -B build && cmake --build build --target net_module", tmp_path)
    script = """if True:
        import net_module, numpy as np  # with build/ on the path

        model = net_module.Model()  # starts reset
        logits = model.step(token=np.array([[0]]))["logits"]
        print(logits.flat[0])
    """
    assert_scores(shell(sys.executable, "-c", script, cwd=tmp_path / "build"), 1)


def test_text(tmp_path):
    flags = {"name": "net", "tokenizer": CHAR_LSTM / "vocabulary.json", "verify": False}
    bundle = glowbridge.compile(CHAR_LSTM / "char_lstm.onnx", output=tmp_path / "out", **flags)
    sh("cmake -S out -B build && cmake --build build --target net_main", tmp_path)
    line = 'echo "When an exception" | build/net_main --max-tokens 24'
    assert sh(line, tmp_path) == " is returned in a string\n"
    (tmp_path / "main.cpp").write_text(TEXT)
    printed = sh(f"{BY_HAND} out/net.tokenizer.cpp out/net.text.cpp && ./a.out", tmp_path)
    assert len(printed) == 64 and printed == bundle.generate("Each ", temperature=0.8)


def test_a_released_bundle_builds_beside_a_new_one(tmp_path):
    """The new one brings its own CMakeLists.txt and shared headers."""
    shutil.unpack_archive(Path(__file__).parents[1] / "bundle/released/0.1.0.zip", tmp_path)
    (tmp_path / "lstm").rename(tmp_path / "out")
    if reason := why_not_runnable(read_manifest(tmp_path / "out")):
        pytest.skip(reason)
    glowbridge.compile(model(), output=tmp_path / "out", name="other", verify=False)
    (tmp_path / "main.cpp").write_text(
        CPP.replace("net_bundle", "other_bundle")
        .replace('"net.hpp"', '"other.hpp"\n#include "net.hpp"\nstatic net_bundle::Storage old;')
        .replace("  model.reset();", "  if (net_bundle::Model(old).run() != 0) return 1;")
    )
    assert_scores(with_cmake(tmp_path, PROJECT.replace("PRIVATE net", "PRIVATE net other")), 3)

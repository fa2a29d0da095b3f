"""A bundle with run-time lengths, as C, C++, Python and the command line see it."""

import json

import numpy as np
import onnxruntime
import pytest
from support.bundles import WARNINGS, edit_manifest, program, shell
from support.open_models import SEQUENCE_DIMS, parsed, sequence_inputs, sequence_model
from typer.testing import CliRunner

import glowbridge
from glowbridge import runtime
from glowbridge.cli.commands import app
from glowbridge.core.errors import BundleError, InputError
from glowbridge.tools.bench import timers


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    return glowbridge.compile(sequence_model(), output=folder, name="net", dim=SEQUENCE_DIMS)


def expected(inputs):
    session = onnxruntime.InferenceSession(sequence_model().SerializeToString())
    return dict(zip(("joined", "top"), session.run(None, inputs), strict=True))


def assert_takes_any_length(model, error):
    for seq, past in ((45, 5), (1, 0), (7, 3)):
        inputs = sequence_inputs(seq, past)
        given = {name: x for name, x in inputs.items() if x.size}
        for outputs in (model.run(given), model.step(inputs)):
            for name, wanted in expected(inputs).items():
                np.testing.assert_allclose(outputs[name], wanted, atol=1e-4, strict=True)
    with pytest.raises(error, match=r"'seq' is 46 along axis 1 of input 'tokens'.* takes 1 to 45"):
        model.run(sequence_inputs(46, 0))
    with pytest.raises(error, match="'seq' is 0 along"):
        model.run(sequence_inputs(0, 0))
    with pytest.raises(error, match=r"is 7 along .* 'tokens', but 6 along axis 1 of input 'gain'"):
        model.run(inputs | {"gain": inputs["gain"][:, :6]})
    with pytest.raises(error, match=r"'gain' has shape \(1, 7, 1\)"):
        model.run(inputs | {"gain": inputs["gain"][:1]})
    with pytest.raises((InputError, TypeError), match="missing"):
        model.run(tokens=inputs["tokens"])


def test_python_takes_any_length(bundle):
    assert_takes_any_length(bundle, InputError)


@pytest.mark.slow
def test_the_pybind11_module_takes_any_length(bundle):
    assert_takes_any_length(runtime.load(bundle.path, pybind=True)._runner._model, ValueError)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "aarch64"])
def test_an_emulated_bundle_takes_any_length(tmp_path, target):
    options = {"output": tmp_path, "dim": SEQUENCE_DIMS, "target": target}
    assert_takes_any_length(glowbridge.compile(sequence_model(), **options), InputError)


CPP = """
#include <cstdio>
#include <vector>
#include "net.hpp"
extern "C" int from_c(uint8_t *, uint8_t *);
static net_bundle::Storage storage;

int main() {
  net_bundle::Model model(storage);
  const int64_t tokens[] = {1, 2, 3, 4, 5, 6};
  if (model.run() != GLOWBRIDGE_BAD_LENGTH) return 1;  // No length has been set.
  if (model.tokens().copy_from(tokens, 6)) return 2;
  if (model.set_seq_length(3) || model.set_past_length(4)) return 3;
  if (model.set_seq_length(46) != GLOWBRIDGE_BAD_LENGTH || model.seq_length() != 3) return 4;
  if (model.set_seq_length((int64_t{1} << 32) + 3) != GLOWBRIDGE_BAD_LENGTH) return 5;
  model.reset();
  if (!model.tokens().copy_from(tokens, 6) || model.tokens()(1, 0) != 4) return 6;
  model.gain().for_each([](float &gain) { gain = 2; });
  if (model.run() || model.joined_length() != 3 || model.joined().length(1) != 3) return 7;
  std::vector<float> joined(model.joined().count());
  if (model.joined().copy_to(joined.data(), joined.size() - 1)) return 8;
  model.joined().copy_to(joined.data(), joined.size());
  for (const float value : joined) std::printf("%.9g\\n", static_cast<double>(value));
  return from_c(storage.mutable_region, storage.activations);
}
"""
C = """
#include "net.h"
int from_c(uint8_t *tensors, uint8_t *work) {
  uint8_t *weights = (uint8_t *)net_linked_weights;
  GLOWBRIDGE_LENGTH(tensors, NET_past_length) = NET_past_length_MAX + 1;
  if (net(weights, tensors, work) != GLOWBRIDGE_BAD_LENGTH) return 11;
  GLOWBRIDGE_LENGTH(tensors, NET_past_length) = 2;
  if (net(weights, tensors, work) != GLOW_SUCCESS) return 12;
  return GLOWBRIDGE_LENGTH(tensors, NET_joined_length) == 5 ? 0 : 13;
}
"""


def test_c_and_cpp_set_and_read_lengths(bundle, tmp_path):
    (tmp_path / "main.cpp").write_text(CPP)
    (tmp_path / "part.c").write_text(C)
    flags = [*WARNINGS, f"-I{bundle.path}"]
    shell(program("gcc"), "-std=c99", *flags, "-c", "part.c", cwd=tmp_path)
    files = [bundle.path / name for name in ("net.o", "net.cpp", "net.weights.cpp")]
    shell(program("g++"), "-std=c++11", *flags, "main.cpp", "part.o", *files, cwd=tmp_path)
    inputs = sequence_inputs(3, 0) | {"tokens": np.arange(1, 7).reshape(2, 3)}
    inputs["gain"][...] = 2
    printed = np.array(shell(tmp_path / "a.out").split(), np.float32)
    np.testing.assert_allclose(printed, expected(inputs)["joined"].ravel(), atol=1e-4)


def test_any_name_of_a_dimension_stays_text(tmp_path):
    names = ['a"b\\', "*/ x\n#error", "x", "__LINE__"]
    inputs = ", ".join(f"float[n] {name}" for name in ("x_length", "b", "c", "d"))
    model = parsed(f"net ({inputs}) => (float[?] y) {{ y = Concat<axis = 0>(x_length, b, c, d) }}")
    for value, name in zip(model.graph.input, names, strict=True):
        value.type.tensor_type.shape.dim[0].dim_param = name
    bundle = glowbridge.compile(model, output=tmp_path, dim=dict.fromkeys(names, "1..2"))
    lengths = {n.name: n.accessor for n in bundle.manifest.lengths if n.is_input}
    assert lengths.keys() == set(names) and lengths["x"] == "x_length_1"


def test_a_changed_bound_in_the_manifest_is_refused(bundle, tmp_path):
    for file in bundle.path.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_manifest(tmp_path, lambda fields: fields["lengths"][0].update(offset=0))
    with pytest.raises(BundleError, match="disagrees with the header on NET_past_length"):
        glowbridge.load(tmp_path)


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_commands_show_true_shapes(bundle, tmp_path):
    shown = command("inspect", bundle.path)
    assert "[2, past + seq, 24]" in shown and "past = 0..5, seq = 1..45" in shown
    np.savez(tmp_path / "in.npz", **sequence_inputs(4, 2))
    arguments = "--inputs", tmp_path / "in.npz"
    assert "2x6x24" in command("run", bundle.path, *arguments, "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["joined"].shape == (2, 6, 24)
    assert "passed" in command("verify", bundle.path, *arguments)


@pytest.mark.slow
def test_bench_times_the_chosen_length(bundle, monkeypatch):
    monkeypatch.setattr(timers, "TURNS", 1)
    report = json.loads(command("bench", bundle.path, "--dim", "seq=3", "--layers", "--json"))
    assert report["lengths"] == {"past": 5, "seq": 3}
    assert report["layers"]["floor"]["multiply_adds"] == 2 * 3 * 8 * 24
    assert sum(call["floor"]["multiply_adds"] for call in report["layers"]["calls"]) == 1152
    for flag, message in (("seq=46", "from 1 to 45"), ("other=1", "it has 'past'")):
        assert message in CliRunner().invoke(app, ["bench", str(bundle.path), "--dim", flag]).output

"""The scale and zero point of a quantized input or output reach firmware."""

import numpy as np
import pytest
from support.bundles import WARNINGS, program, shell
from support.graphs import parse, run

import glowbridge
from glowbridge.graph.quantization import QuantizationParameters, io_quantization
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions

GRIDS = {
    "a": np.float32(0.25),
    "az": np.int8(-3),
    "b": np.float32(0.1),
    "bz": np.uint8(130),
    "w": np.ones((4, 4), np.int8),
    "each": np.float32([1, 2, 3, 4]),
}
# The second output has the name that the first one's macro would have.
MODEL = parse(
    """g (int8[2,4] x) => (y, y_SCALE) {
      t = Transpose(x) r = DequantizeLinear(t, a, az) q = QuantizeLinear(r, b, bz)
      y = Transpose(q) y_SCALE = Neg(x) }""",
    **GRIDS,
)
REALS = np.float32([[0.125, 0.375, -0.125, -0.375], [0.3, 1e30, -np.inf, -31.2]])


@pytest.fixture(scope="module")
def bundle():
    return glowbridge.compile(MODEL, name="net", verify=False)


def found(body):
    model = parse(f"g (int8[2,4] x) => (y) {{ {body} }}", **GRIDS)
    return io_quantization(normalize(model, ModelOptions()).model.graph)


def test_scalings_are_found_only_where_they_are_certain():
    grid = QuantizationParameters(0.25, -3)
    assert found("y = QLinearMatMul(x, a, az, w, b, az, a, az)") == {"x": grid, "y": grid}
    assert found("y = DequantizeLinear(x, a)") == {"x": QuantizationParameters(0.25, 0)}
    assert not found("y = DequantizeLinear(x, each)")
    assert not found("n = Neg(x) y = DequantizeLinear(n, a)")
    assert not found("p = DequantizeLinear(x, a) q = DequantizeLinear(x, b) y = Add(p, q)")


def test_the_manifest_has_them(bundle):
    tensors = (*bundle.manifest.inputs, *bundle.manifest.outputs)
    expected = [(0.25, -3), (float(np.float32(0.1)), 130), (None, None)]
    assert [(tensor.scale, tensor.zero_point) for tensor in tensors] == expected


@pytest.mark.parametrize(("compiler", "standard"), [("g++", "c++11"), ("clang++", "c++20")])
def test_the_loader_converts_as_onnx_does(bundle, tmp_path, compiler, standard):
    reals = ", ".join("-INFINITY" if np.isinf(x) else f"{float(x)!r}f" for x in REALS.flat)
    (tmp_path / "main.cpp").write_text(
        f"""#include <cmath>\n#include <cstdio>\n#include "net.hpp"
        static_assert(NET_x_ZERO_POINT == -3 && NET_y_ZERO_POINT == 130, "");
        static net_bundle::Storage storage;
        int main() {{
          net_bundle::Model model(storage);
          float reals[] = {{{reals}}};
          model.x().quantize(reals);
          model.run();
          model.y().dequantize(reals);
          for (size_t at = 0; at < 8; ++at) printf("%d %.9g\\n", model.x()[at], reals[at]);
          return NET_x_SCALE < model.y().scale();
        }}"""
    )
    files = ["main.cpp", bundle.path / "net.weights.cpp", bundle.path / "net.o"]
    shell(program(compiler), f"-std={standard}", *WARNINGS, "-I", bundle.path, *files, cwd=tmp_path)
    printed = np.array(shell(tmp_path / "a.out").split(), np.float32).reshape(2, 4, 2)
    quantize = parse("g (float[2,4] r) => (x) { x = QuantizeLinear(r, a, az) }", **GRIDS)
    x = run(quantize, {"r": REALS})["x"]
    np.testing.assert_array_equal(printed[..., 0], x)
    y = (np.float32(bundle.run(x=x)["y"]) - 130) * GRIDS["b"]
    np.testing.assert_array_equal(printed[..., 1], y)


@pytest.mark.parametrize(("statement", "floats"), [("[0] = 1", False), (".set_real(0, 1)", True)])
def test_floating_point_comes_only_with_a_conversion(bundle, tmp_path, statement, floats):
    (tmp_path / "use.cpp").write_text(
        f'#include "net.hpp"\nvoid use(net_bundle::Model &model) {{ model.x(){statement}; }}'
    )
    flags = ["-mcpu=cortex-m0plus", "-O0", "-S", "-o", "-", "-I", bundle.path]
    assembly = shell(program("arm-none-eabi-g++"), *flags, tmp_path / "use.cpp")
    assert ("__aeabi_f" in assembly) == floats

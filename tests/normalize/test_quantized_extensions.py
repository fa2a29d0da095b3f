"""ONNX Runtime's own quantized operators give its results once decomposed, within one level."""

import numpy as np
import onnx
import pytest
from support.graphs import noise

from glowbridge.core.errors import BlockedError
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.graph.serialization import to_onnx
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions
from glowbridge.quantize import fuse_qdq

RANDOM = np.random.default_rng(0)


def weights_of(dtype):
    middle = 128 if dtype == "uint8" else 0

    def steps(*shape, dtype=dtype):
        return RANDOM.integers(0, 256, shape).astype(dtype)

    return {
        "s": np.float32(0.02),
        "t": np.float32([0.035]),
        "u": np.float32(1 / 256),
        "wide": np.float32(0.2),
        "z": np.array(middle - 9, dtype),
        "o": np.array(middle + 5, dtype),
        "low": np.array(middle - 128, dtype),
        "row": steps(4),
        "flags": np.array([True, False, False, True]),
        "w": steps(4, 3, dtype="int8"),
        "wt": steps(3, 4, dtype="int8"),
        "k": steps(3, 4, 2, 2, dtype="int8"),
        "ws": np.float32([0.01, 0.02, 0.005]),
        "wz": np.zeros(3, np.int8),
        "c": np.int32([900, -4000, 70]),
        "bias": noise(3),
        "qkv": steps(4, 12),
        "qkvb": noise(12),
        "words": steps(9, 4),
        "places": steps(5, 4),
        "cube": np.zeros((1, 4, 16), dtype),
    }


def model_of(dtype, x, layer):
    imports = '"" : 13, "com.microsoft" : 1'
    graph = f"g ({x} x) => (y) {{ {layer.replace('=', '= com.microsoft.', 1)} }}"
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {graph}")
    weights = weights_of(dtype)
    for name in sorted(weights.keys() & set(model.graph.node[0].input)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights[name], name))
    return model


def compared(model, x):
    network = normalize(model, ModelOptions())
    spelt = to_onnx(network)
    assert {node.domain for node in spelt.graph.node} == {""}
    actual, expected = (Session(form).run({"x": x})["y"] for form in (spelt, model))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 3
    step = 1e-5 * np.abs(expected).max() if expected.dtype.kind == "f" else 1
    np.testing.assert_allclose(np.float64(actual), expected, atol=step, rtol=0)
    return network


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ("3,4", "QLinearAdd(x, s, z, row, s, o, wide, z)"),
        ("3,4", "QLinearAdd(x, s, z, x, s, o, wide)"),
        ("3,4", "QLinearMul(x, s, z, row, s, o, wide, z)"),
        ("3,4", "QLinearSigmoid(x, s, z, u, low)"),
        ("3,4", "QLinearLeakyRelu<alpha=0.3>(x, s, z, t, o)"),
        ("3,4", "QLinearConcat<axis=-1>(s, z, x, s, z, x, t, o)"),
        ("2,3,4", "QLinearSoftmax<axis=1, opset=13>(x, s, z, u, low)"),
        ("2,3,4", "QLinearSoftmax<axis=1, opset=11>(x, s, z, u, low)"),
        ("2,4,3,3", "QLinearGlobalAveragePool(x, s, z, s, o)"),
        ("2,3,3,4", "QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, o)"),
        ("1,2,5,5", "QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x, s, z, s, o)"),
        ("1,5,5,2", "QLinearAveragePool<kernel_shape=[2,2], channels_last=1>(x, s, z, s, o)"),
        ("1,3,3,4", "QLinearConv<channels_last=1>(x, s, z, k, ws, wz, wide, o, c)"),
        ("5,4", "QGemm(x, s, z, w, ws, wz, c, wide, o)"),
        ("4,5", "QGemm<alpha=0.5, transA=1, transB=1>(x, s, z, wt, ws, wz, c, wide, o)"),
    ],
)
def test_operators_on_steps_run_in_integers(dtype, shape, layer):
    x = RANDOM.integers(0, 256, [*map(int, shape.split(","))]).astype(dtype)
    network = compared(model_of(dtype, f"{dtype}[{shape}]", f"y = {layer}"), x)
    assert fuse_qdq(network).float_layers == ()


@pytest.mark.parametrize(
    ("dtype", "shape", "layer"),
    [
        ("float32", "3,4", "QuantizeLinear(x, t, z)"),
        ("uint8", "3,4", "DequantizeLinear(x, s, z)"),
        ("uint8", "3,4", "QLinearWhere(flags, x, s, z, row, s, o, t, z)"),
        ("uint8", "5,4", "QGemm(x, s, z, w, ws, wz, c)"),
        ("uint8", "2,5,4", "MatMulIntegerToFloat(x, w, s, ws, z, wz, bias)"),
        ("float32", "2,5,4", "DynamicQuantizeMatMul(x, w, ws, wz, bias)"),
        ("float32", "5,4", "DynamicQuantizeMatMul(x, w, s)"),
        ("uint8", "2,5,4", 'QAttention<num_heads=2>(x, qkv, qkvb, s, u, "", z, o)'),
        (
            "int32",
            "2,5",
            'QEmbedLayerNormalization(x, "", words, places, "", row, row, "", '
            's, u, "", s, u, z, o, "", z, o)',
        ),
    ],
)
def test_operators_with_a_float_side(dtype, shape, layer):
    dims = [*map(int, shape.split(","))]
    x = (
        noise(*dims)
        if dtype == "float32"
        else RANDOM.integers(0, 9 if dtype == "int32" else 256, dims)
    )
    results = "y, n" if "Embed" in layer else "y"
    declared = f"{dtype.replace('float32', 'float')}[{shape}]"
    compared(model_of("uint8", declared, f"{results} = {layer}"), x.astype(dtype))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("DynamicQuantizeLSTM(x, w, w)", "lacks its operand number 8"),
        ('DynamicQuantizeLSTM(x, w, w, "", "", "", "", "", s, z, s, z)', "three axes"),
        ('DynamicQuantizeLSTM(x, cube, cube, "", "", "", "", "", ws, z, s, z)', "don't fit"),
        ("QLinearAdd(x, s, z)", "lacks its operand number 3"),
        ("QGemm(x, s, z, row, s, z, c)", "should be a matrix"),
    ],
)
def test_refusals(layer, message):
    with pytest.raises(BlockedError, match=message):
        normalize(model_of("uint8", "uint8[3,4]", f"y = {layer}"), ModelOptions())

"""Models from ONNX Runtime's `quantize_dynamic` run in integers, at run-time lengths too."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from support.backend import HOST, Net

from glowbridge.options import parse_model_options
from glowbridge.pipeline import compile_model

pytestmark = pytest.mark.slow


def verified_source(model, folder):
    model.graph.input[0].type.tensor_type.shape.dim[-2].dim_param = "rows"
    options = parse_model_options(dim={"rows": "1..13"})
    result = compile_model(model, None, folder / "out", options, HOST)
    assert result.verification.status == "passed", result.verification.reason
    return (folder / "out" / "net.layers.inc").read_text()


@pytest.mark.parametrize(
    "settings",
    [{}, {"per_channel": True, "reduce_range": True}, {"weight_type": QuantType.QUInt8}],
    ids=["default", "reduced", "unsigned"],
)
def test_quantize_dynamic(tmp_path, settings):
    net = Net(opset=17)
    hidden = net.node("MatMul", net.input(2, 13, 256), net.noise(256, 530) / 16)
    planes = net.node("Transpose", net.node("Relu", hidden), perm=[0, 2, 1])
    net.node("Conv", planes, net.noise(8, 530, 3), net.noise(8), pads=[1, 1])
    onnx.save(onnx.shape_inference.infer_shapes(net.model()), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "model.onnx", **settings)
    model = onnx.load(tmp_path / "model.onnx")
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    source = verified_source(model, tmp_path)
    assert "integer_matmul<" in source and "integer_convolution<" in source


def test_the_fused_operators(tmp_path):
    net = Net()
    first, second = (np.int8(net.noise(*shape) * 25) for shape in ((256, 512), (512, 256)))
    vendor = {"domain": "com.microsoft"}
    x = net.node("DynamicQuantizeMatMul", net.input(1, 13, 256), first, 0.01, **vendor)
    levels, scale, zero = net.node("DynamicQuantizeLinear", x, outputs=3)
    net.node("MatMulIntegerToFloat", levels, second, scale, 0.01, zero, **vendor)
    assert verified_source(net.model(), tmp_path).count("integer_matmul<") == 2

"""`MatMulNBits`, `GatherBlockQuantized` and blocked int4, compared with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support.backend import Net
from support.graphs import noise, parse, run, run_network

import glowbridge
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions


def n_bits(net, bits, zeros=None, depth=80, block=32, rows=(2, 3), groups=False, **attributes):
    columns, blocks = 24, -(-depth // block)

    def packed(*shape):
        return net.random.integers(0, 256, shape).astype(np.uint8)

    zero_points = {
        None: None,
        "packed": packed(columns, -(-blocks * bits // 8)),
        "float": net.random.uniform(0, 2**bits, (columns, blocks)).astype(np.float32),
    }[zeros]
    operands = (
        net.input(*rows, depth),
        packed(columns, blocks, block * bits // 8),
        net.noise(columns * blocks) / 2**bits,
        zero_points,
        np.arange(depth, dtype=np.int32) // block if groups else None,
        net.noise(columns) if zeros else None,
    )
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, **attributes}
    return net.node("MatMulNBits", *operands, domain="com.microsoft", **attributes)


def gather(net, bits, has_zeros):
    data = net.random.integers(0, 256, (20, 96 * bits // 8)).astype(np.uint8)
    zeros = net.random.integers(0, 256, (20, -(-3 * bits // 8))).astype(np.uint8)
    operands = data, net.feed(np.array([[3, -1]])), net.noise(20, 3), zeros if has_zeros else None
    net.node("GatherBlockQuantized", *operands, domain="com.microsoft", bits=bits, block_size=32)


def test_every_form_computes_what_onnx_runtime_does():
    net = Net()
    for bits in (2, 4, 8):
        for zeros in (None, "packed"):
            n_bits(net, bits, zeros, block=net.pick(16, 32, 128))
            gather(net, bits, has_zeros=bool(zeros))
    n_bits(net, 4, "float")
    n_bits(net, 4, "float", depth=64, rows=())
    n_bits(net, 4, depth=64, groups=True)
    actual = run_network(net.network(), net.feeds)
    for name, expected in run(net.model(), net.feeds).items():
        np.testing.assert_allclose(actual[name], expected, 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"N": 25}, "its weights .* don't fit"), ({"K": 7}, "K of 7"), ({"bits": 3}, "3 bits")],
)
def test_sizes_that_disagree_are_refused(attributes, message):
    n_bits(net := Net(), 4)
    model = net.model()
    for attribute in model.graph.node[0].attribute:
        attribute.i = attributes.get(attribute.name, attribute.i)
    with pytest.raises(glowbridge.ModelError, match=message):
        normalize(model, ModelOptions())


@pytest.mark.parametrize(
    "flags",
    [
        {"accuracy_level": 4},
        pytest.param({"is_symmetric": True}, marks=pytest.mark.slow),
        pytest.param({"quant_format": "QDQ"}, marks=pytest.mark.slow),
        pytest.param({"quant_format": "QDQ", "is_symmetric": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_files_of_onnx_runtimes_quantizer_verify_and_stay_in_4_bits(flags):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = parse(
        """g (int64[1,5] i) => (float[1,5,64] y) {
          x = Gather(table, i) h = MatMul(x, v) a = Tanh(h) y = MatMul(a, w) }""",
        table=noise(96, 128),
        v=noise(128, 120, seed=1) / 10,
        w=noise(120, 64, seed=2),
    )
    form = QuantFormat[flags.get("quant_format", "QOperator")]
    operators = ("MatMul", "Gather") if form is QuantFormat.QOperator else ("MatMul",)
    flags = {**flags, "quant_format": form, "op_types_to_quantize": operators}
    (quantizer := MatMulNBitsQuantizer(model, block_size=32, **flags)).process()
    bundle = glowbridge.compile(
        onnx.ModelProto.FromString(quantizer.model.model.SerializeToString())
    )
    table_bits = 6 if "Gather" in operators else 32
    assert bundle.manifest.memory.constant < (96 * 128 * table_bits + 120 * 192 * 6) / 8

"""Weights of 4, 8 and 16 bits for a `Net`."""

import numpy as np
import onnx_ir as ir
from support.backend import Net

BFLOAT16, INT4, UINT4 = (ir.DataType[name].numpy() for name in ("BFLOAT16", "INT4", "UINT4"))
# The bits of each kind, counting its scales and zero points.
KINDS = {"float16": 16, "bfloat16": 16, "int4": 4.5, "uint4": 5.25, "int8": 9}


def narrow(net, kind, *shape, axis, block=32):
    """Weights whose blocks, if they have any, lie along `axis`."""
    if kind in ("float16", "bfloat16"):
        floats = net.noise(*shape) * net.random.choice([0.2, 1e-5], shape)  # Some are subnormal.
        return floats.astype(BFLOAT16 if kind == "bfloat16" else kind).astype(np.float32)
    dtype, low, high = {
        "int4": (INT4, -8, 8),
        "uint4": (UINT4, 0, 16),
        "int8": (np.int8, -128, 128),
    }[kind]
    blocks = [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
    scales = net.noise(*blocks) / (high - low) / 2
    operands = [net.random.integers(low, high, shape).astype(np.int8).astype(dtype), scales]
    if kind == "int4":
        operands[1] = scales.astype(np.float16).astype(np.float32)
    if kind == "uint4":
        operands.append(net.random.integers(low, high, blocks).astype(np.int8).astype(dtype))
    return net.node("DequantizeLinear", *operands, axis=axis, block_size=block)


def every_reader():
    net = Net()
    for kind in KINDS:
        net.node("MatMul", net.input(net.pick(1, 9), 45), narrow(net, kind, 45, 21, axis=0))
        net.node("Gather", narrow(net, kind, 17, 35, axis=1), net.feed(np.array([0, 16])))
    net.node("Conv", net.input(1, 16, 4, 4), narrow(net, "int4", 10, 16, 3, 3, axis=1))
    return net

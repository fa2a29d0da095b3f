"""Decomposes the fused convolutions, products and GELUs that ONNX Runtime's optimizer writes."""

import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported

MICROSOFT = "com.microsoft"
WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
# Each fused activation, and the attributes that its parameters become.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(call: Call, x: ir.Value, parameters: dict[str, float]) -> ir.Value:
    name = call.attribute("activation", "")
    if name == "Clip" and {"alpha", "beta"} <= parameters.keys():
        return call.op("Clip", x, *(call.scalar(parameters[end], x) for end in ("alpha", "beta")))
    if name and name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r}")
    return call.op(name, x, **{k: parameters.get(k) for k in _ACTIVATIONS[name]}) if name else x


@decomposition(MICROSOFT, "FusedConv")
def _convolution(call: Call) -> list[ir.Value]:
    y = call.op("Conv", call.input(0), call.input(1), call.optional(2), **call.attributes(*WINDOW))
    numbers: tuple[float, ...] = call.attribute("activation_params", ())
    parameters = dict(zip(("alpha", "beta"), numbers, strict=False))
    return [_activated(call, call.plus(y, 3), parameters)]


@decomposition(MICROSOFT, "FusedGemm")
def _gemm(call: Call) -> list[ir.Value]:
    attributes = call.attributes("alpha", "beta", "transA", "transB")
    y = call.op("Gemm", call.input(0), call.input(1), call.optional(2), **attributes)
    parameters = {
        name: call.attribute(f"activation_{name}", 0.0)
        for name in ("alpha", "beta", "gamma")
        if f"activation_{name}" in call.node.attributes
    }
    return [_activated(call, y, parameters)]


@decomposition(MICROSOFT, "FusedMatMul", "TransposeMatMul")
def _product(call: Call) -> list[ir.Value]:
    factors = []
    for index, side in enumerate("AB"):
        factor = call.input(index)
        order = plain = list(range(len(shape_of(factor))))
        if call.attribute(f"transBatch{side}", 0) and len(order) > 2:
            order = [*order[1:-1], 0, order[-1]]
        if call.attribute(f"trans{side}", 0):
            order = order[:-2] + order[-2:][::-1]
        factors.append(factor if order == plain else call.op("Transpose", factor, perm=order))
    y, alpha = call.op("MatMul", *factors), call.attribute("alpha", 1.0)
    return [y if alpha == 1 else call.op("Mul", y, call.scalar(alpha, y))]


@decomposition(MICROSOFT, "Gelu", "BiasGelu", "FastGelu")
def _gelu(call: Call) -> list[ir.Value]:
    form = "tanh" if call.node.op_type == "FastGelu" else "none"
    return [call.op("Gelu", call.plus(call.input(0), 1), approximate=form)]


@decomposition(MICROSOFT, "QuickGelu")
def _quick_gelu(call: Call) -> list[ir.Value]:
    x = call.input(0)
    scaled = call.op("Mul", x, call.scalar(call.attribute("alpha", 1.702), x))
    return [call.op("Mul", x, call.op("Sigmoid", scaled))]

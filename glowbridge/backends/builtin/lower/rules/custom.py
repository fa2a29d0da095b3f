"""The lowering rule for the operators of `--custom-op`, whose functions take row-major tensors."""

import numpy as np

from glowbridge.backends.builtin.ir.builder import UnsupportedError, allocate
from glowbridge.backends.builtin.ir.primitives import CallFunction
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.graph.custom_ops import DOMAIN, CustomCall, custom_calls


@rule(DOMAIN)
def _custom(layer: Layer) -> list[View]:
    call = CustomCall.of(layer.node)
    _require_attributes_read(layer, call)
    given = map(layer.optional_input, range(len(call.inputs)))
    inputs = [x and layer.build.contiguous(x) for x in given]
    outputs = [allocate(y.shape, np.dtype(y.dtype)) for y in call.outputs]
    layer.build.emit(CallFunction(tuple(outputs), tuple(inputs), call))
    return outputs


def _require_attributes_read(layer: Layer, call: CustomCall) -> None:
    """A function may have an attribute's value written into it, but only if there is just one."""
    assert layer.node.graph is not None
    for other in custom_calls(layer.node.graph):
        for macro, _ in sorted({*call.attributes} - {*other.attributes}):
            if other.operator == call.operator and macro not in call.source:
                raise UnsupportedError(
                    f"this operator's layers differ in an attribute that {call.function} ignores",
                    f"Read it from the macro {macro}",
                )

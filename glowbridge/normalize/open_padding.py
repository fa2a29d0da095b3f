"""Replaces `auto_pad` with explicit padding for a convolution or pool over an open axis.

With a stride, SAME padding depends on the length. Where even the part before the start does, it
becomes a Pad in front of the layer.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.lengths import lengths_in, maximum
from glowbridge.graph.symbolic.conditions import cannot_pass
from glowbridge.graph.values import constant, dtype_of, input_shape, required
from glowbridge.graph.windows import Window, per_axis, set_pads, split_padding


def pad_open_axes(builder: Builder, node: ir.Node, mode: str, windows: Sequence[Window]) -> None:
    sizes = input_shape(node)[2:]
    if node.attributes.get_int("ceil_mode", 0) or "output_shape" in node.attributes:
        raise cannot_pass(sizes)  # ONNX's tools disagree on these.
    if mode == "VALID":
        totals = [0] * len(sizes)
    elif node.op_type == "ConvTranspose":
        extras = per_axis(node, "output_padding", 0, len(sizes))
        totals = [w.span() + extra - w.stride for w, extra in zip(windows, extras, strict=True)]
        if min(totals) < 0:
            raise cannot_pass(sizes)
    else:
        axes = zip(windows, sizes, strict=True)
        totals = [maximum(w.span(-(-size // w.stride)) - size, 0) for w, size in axes]
    befores, afters = zip(*(split_padding(total, mode) for total in totals), strict=True)
    if lengths_in(befores):
        _pad_input(builder, node, [0, 0, *befores, 0, 0, *afters])
        set_pads(node, [0] * 2 * len(sizes))
    else:  # The most padding at the end gives every length the same windows as its own would.
        set_pads(node, [*befores, *map(int, afters)])


def _pad_input(builder: Builder, node: ir.Node, amounts: Sequence[int]) -> None:
    data, fill = required(node.inputs[0]), None
    dtype = dtype_of(data)
    if node.op_type == "MaxPool" and len(node.outputs) == 1:
        fill = constant(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)
    elif node.op_type not in ("Conv", "LpPool") and not node.attributes.get_int(
        "count_include_pad"
    ):
        raise cannot_pass(amounts)
    node.replace_input_with(0, builder.op("Pad", data, builder.sizes(amounts, data), fill))

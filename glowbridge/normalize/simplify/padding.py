"""Folds a Pad that adds zeros to the spatial axes into the convolution that reads it."""

import onnx_ir as ir

from glowbridge.graph.editor import redirect
from glowbridge.graph.traits import moved_operands
from glowbridge.graph.values import pad_amounts, required
from glowbridge.graph.windows import auto_pad, set_pads


def fold_padding(graph: ir.Graph) -> None:
    # Go from last to first, so that a convolution absorbs a whole chain of Pads.
    for node in reversed(graph):
        amounts = pad_amounts(node) if node.op_type == "Pad" else None
        if amounts is None:
            continue
        data = required(node.inputs[0])
        if not any(map(any, amounts)):
            redirect(node.outputs[0], data)
        elif _adds_zeros(node) and not any(map(any, amounts[:2])) and min(map(min, amounts)) >= 0:
            for reader, index in node.outputs[0].uses():
                if reader.op_type == "Conv" and index == 0:
                    _absorb(reader, data, amounts[2:])


def _adds_zeros(pad: ir.Node) -> bool:
    return bool(moved_operands(pad)) and pad.attributes.get_string("mode", "constant") == "constant"


def _absorb(convolution: ir.Node, data: ir.Value, amounts: list[tuple[int, int]]) -> None:
    attributes = convolution.attributes
    mode = auto_pad(convolution)
    if mode is not None and (mode != "VALID" or "pads" in attributes):
        return
    added = [before for before, _ in amounts] + [after for _, after in amounts]
    own = attributes.get_ints("pads", [0] * len(added))
    set_pads(convolution, [a + b for a, b in zip(own, added, strict=True)])
    convolution.replace_input_with(0, data)

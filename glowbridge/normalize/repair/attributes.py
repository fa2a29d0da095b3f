"""Repairs convolution and pool attributes, such as `strides`, that have the wrong length.

Some exporters write one value for all axes, or include the batch and channel axes.
"""

import onnx_ir as ir

from glowbridge.core.strings import listing
from glowbridge.graph.network import describe_layer
from glowbridge.graph.traits import Trait, has_trait, operator_info
from glowbridge.graph.values import operand
from glowbridge.normalize.context import RepairContext

# Each attribute's neutral value, and how many values it has for each spatial axis.
_PER_AXIS = {
    "kernel_shape": (1, 1),
    "strides": (1, 1),
    "dilations": (1, 1),
    "output_padding": (0, 1),
    "pads": (0, 2),
}


def fit_attribute_lengths(ctx: RepairContext) -> None:
    model, changes = ctx.model, []
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if not node.domain and has_trait(node, Trait.CONVOLUTION | Trait.POOL):
                changes += _fit_layer(node)
    if changes:
        ctx.notices.append(f"attributes of the wrong length were repaired: {listing(changes)}.")


def _fit_layer(node: ir.Node) -> list[str]:
    written = {
        name: list(attribute.value)
        for name, attribute in node.attributes.items()
        if name in _PER_AXIS and attribute.type == ir.AttributeType.INTS and not attribute.is_ref()
    }
    taps = _filter_taps(node)
    rank = len(taps or written.get("kernel_shape", ()))
    changes = []
    for name, numbers in written.items():
        neutral, sides = _PER_AXIS[name]
        if not rank or len(numbers) == rank * sides:
            continue
        meanings = _meanings(numbers, rank, neutral, sides)
        if name == "kernel_shape":
            meanings &= {taps}
        if len(meanings) == 1:
            meant = list(meanings.pop())
            node.attributes.add(ir.AttrInt64s(name, meant))
            changes.append(f"{name} of {describe_layer(node)} from {numbers} to {meant}")
    return changes


def _filter_taps(node: ir.Node) -> tuple[int, ...]:
    """Returns the kernel size from the weights, or () if they are absent or computed."""
    index = operator_info(node).weights
    filters = None if index is None else operand(node, index)
    if filters is not None and (source := filters.producer()) and source.inputs:
        filters = source.inputs[0] if source.op_type == "DequantizeLinear" else None
    tensor = None if filters is None else ir.convenience.get_const_tensor(filters)
    return () if tensor is None else tuple(tensor.shape.numpy()[2:])


def _meanings(numbers: list[int], rank: int, neutral: int, sides: int) -> set[tuple[int, ...]]:
    """Returns every list of the right length that the exporter could have meant."""
    if len(numbers) < rank * sides:
        alike = set(numbers or [neutral])
        is_shorthand = len(alike) == 1 and len(numbers) in (0, 1, rank)
        return {(*alike,) * rank * sides} if is_shorthand else set()
    if sides > 1 or len(numbers) != rank + 2 or numbers[0] != neutral:
        return set()
    # The list includes the batch and channel axes, with the channels either first or last.
    splits = ((numbers[1], numbers[2:]), (numbers[-1], numbers[1:-1]))
    return {tuple(spatial) for channels, spatial in splits if channels == neutral}

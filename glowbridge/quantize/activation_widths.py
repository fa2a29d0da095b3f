"""Chooses the activations that get 16 bits instead of 8, and the scales of recurrent states.

They are the tensors of recurrent layers and of the dense layers around them, the residual stream
that a layer normalization reads, 16-bit inputs, and the tensors of the layers that a caller names.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_

import onnx_ir as ir

from glowbridge.graph.network import constant_of
from glowbridge.graph.quantization import quantization_at
from glowbridge.graph.recurrence import Recurrence, initial_state
from glowbridge.graph.traits import Trait, has_trait, moved_operands
from glowbridge.graph.values import name_of, required
from glowbridge.quantize.calibration import WIDE_LEVELS, Range, recurrent_result
from glowbridge.quantize.feedback import SQUASHING
from glowbridge.quantize.roles import Role, activations
from glowbridge.quantize.selection import Selection
from glowbridge.quantize.weights import weights_of

# A long stream may take a state further than the samples did, so an unbounded one gets this room.
_HEADROOM = 4
_LEAST_CELL_RANGE = 16
_MAX_DEPTH = 1024  # A deeper product of 16-bit inputs is likely to need slow 64-bit sums.
_KEEPS_WIDTH = (Role.MOVE, Role.CLAMP, Role.BIAS)


def wide_tensors(selection: Selection, asked: Iterable[ir.Value]) -> set[ir.Value]:
    """Returns the activations that get 16 bits. They include those that were `asked` for."""
    roles = selection.roles

    def spread(seeds: Iterable[ir.Value], crosses: Callable[[ir.Node], bool]) -> set[ir.Value]:
        found = set(reached := list(seeds))
        for value in reached:
            for node in (value.producer(), *value.consumers()):
                if node and node in roles and crosses(node):
                    reached += (new := {*activations(node), *node.outputs} - found)
                    found |= new
        return found

    def keeps_width(node: ir.Node) -> bool:
        return roles[node] in _KEEPS_WIDTH

    def is_dense(node: ir.Node) -> bool:
        depths = (w.array.size // w.channels for w in weights_of(node))
        return not has_trait(node, Trait.NCHW) and max(depths, default=0) <= _MAX_DEPTH

    cells = [n for n in roles if roles[n] is Role.RECURRENT or n in selection.feedback.in_cells]
    normalized = [activations(n)[0] for n in roles if n.op_type == "LayerNormalization"]
    # The second operand of a product takes the place of weights, whose kernels read 8 bits.
    products = [n for n in roles if n.op_type == "MatMul" and roles[n] is Role.ARITHMETIC]
    wide = spread((x for node in cells for x in (*activations(node), *node.outputs)), is_dense)
    wide |= spread(normalized, lambda node: keeps_width(node) or node.op_type == "Add")
    wide -= spread((required(node.inputs[1]) for node in products), keeps_width)
    return wide | spread([*asked, *selection.wide_inputs], keeps_width)


def with_headroom(selection: Selection, ranges: Mapping[ir.Value, Range]) -> dict[ir.Value, Range]:
    """Returns larger ranges for the tensors of cells that are made of plain operators."""
    return {
        value: ranges[value] * _HEADROOM
        for node, role in selection.roles.items()
        if node in selection.feedback.in_cells and node.op_type not in SQUASHING
        if role in (Role.LINEAR, Role.BIAS, Role.ARITHMETIC)
        for value in node.outputs
    }


def fixed_ranges(
    graph: ir.Graph,
    selection: Selection,
    ranges: Mapping[ir.Value, Range],
    calibrated: Mapping[str, Range],
) -> dict[ir.Value, Range]:
    """Returns the 16-bit ranges that no neighbour may change: those of states and of inputs.

    A state has one range all the way around its loop, so that carrying it rounds nothing.
    """
    groups: list[tuple[set[ir.Value], Range]] = []

    def tie(values: set[ir.Value], needed: Range) -> None:
        joined = [group for group in groups if group[0] & values]
        groups[:] = [group for group in groups if not group[0] & values]
        needs = [needed, *(x for _, x in joined), *(ranges[x] for x in values if x in ranges)]
        groups.append((values.union(*(members for members, _ in joined)), reduce(or_, needs)))

    for node in (node for node, role in selection.roles.items() if role is Role.RECURRENT):
        starts = initial_state(node)
        node.resize_outputs(1 + len(starts))  # An unused final state still holds the range.
        for part, start in enumerate(starts):
            results = node.outputs[2:] if part else node.outputs[:2]
            given = [start] if start and start.const_value is None else []
            tie({*results, *given}, _state_range(node, part, start, calibrated))
    ports = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    for state in selection.cell_states:
        tie(_copies(ports[state.input], ports[state.output]), Range())
    fixed = {value: found.widened() for values, found in groups for value in values}
    for value in selection.wide_inputs:
        params = quantization_at(source, 1) if (source := value.producer()) else None
        assert params is not None
        fixed[value] = Range(-WIDE_LEVELS, WIDE_LEVELS, is_wide=True) * float(params.scale)
    return fixed


def _state_range(
    node: ir.Node, part: int, start: ir.Value | None, calibrated: Mapping[str, Range]
) -> Range:
    """Returns the range that a recurrent layer needs for `h`, or for `c` if `part` is 1."""
    content = constant_of(start)
    needed = Range(-1, 1) | (Range() if content is None else Range.of(content))
    if part:
        seen = calibrated[recurrent_result(node, 2)]
        return (needed | seen) * _HEADROOM | Range(0, _LEAST_CELL_RANGE)
    if all(direction.is_bounded for direction in Recurrence.of(node).directions):
        return needed
    return (needed | calibrated[recurrent_result(node, 0)]) * _HEADROOM


def _copies(start: ir.Value, end: ir.Value) -> set[ir.Value]:
    """Returns a state's two ends, the parts cut from one, and those that form the other."""
    parts, pieces = [start], [end]
    for value in parts:
        parts += [y for n in value.consumers() if moved_operands(n) == [value] for y in n.outputs]
    for value in pieces:
        pieces += moved_operands(node) if (node := value.producer()) else ()
    return {*parts, *pieces}

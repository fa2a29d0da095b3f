"""Repairs a graph's structure: node order, duplicate names, and what it lists as inputs."""

import onnx_ir as ir

from glowbridge.core.notices import RoutineNotice
from glowbridge.core.strings import listing
from glowbridge.graph.cleanup import UniqueNames
from glowbridge.graph.network import describe_layer
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, state_parts
from glowbridge.graph.values import name_of, operand
from glowbridge.normalize.context import RepairContext
from glowbridge.normalize.parsing import malformed

_UNLISTED_WEIGHTS_IR_VERSION = 4  # Before this version, every weight had to be an input too.


def sort_nodes(ctx: RepairContext) -> None:
    graph = ctx.model.graph
    places = {node: place for place, node in enumerate(graph.all_nodes())}
    early = [
        describe_layer(node)
        for node, place in places.items()
        if any(places.get(source, 0) > place for source in node.predecessors())
    ]
    try:
        graph.sort()
    except ValueError as error:
        raise malformed(error) from error
    if early:
        ctx.notices.append(
            RoutineNotice(
                f"the layers were sorted, since some came before what they read: {listing(early)}."
            )
        )


def make_node_names_unique(ctx: RepairContext) -> None:
    names, renamed = UniqueNames(), []
    for node in ctx.model.graph:
        preferred = name_of(node)
        node.name = names.claim(preferred)
        if node.name != preferred:
            renamed.append(repr(node.name))
    if renamed:
        ctx.notices.append(
            RoutineNotice(f"layers that shared a name were numbered: {listing(renamed)}.")
        )


def remove_weight_inputs(ctx: RepairContext) -> None:
    """Removes the weights from the graph's inputs, except those that `--const` replaces."""
    model = ctx.model
    inputs, replaced = list(model.graph.inputs), ctx.options.constants
    weights = {v: repr(v.name) for v in inputs if v.is_initializer() and v.name not in replaced}
    if weights:
        model.graph.inputs.clear()
        model.graph.inputs.extend(value for value in inputs if value not in weights)
        model.ir_version = max(model.ir_version, _UNLISTED_WEIGHTS_IR_VERSION)
        names = listing(weights.values())
        ctx.notices.append(
            RoutineNotice(f"weights that are listed as inputs are compiled in: {names}.")
        )


def drop_undeclared_state(ctx: RepairContext) -> None:
    """Disconnects a recurrent layer's initial state if nothing in the model defines it.

    The layer then starts from zero, and `lift_states` declares the state once it has a shape.
    """
    for node in ctx.model.graph:
        if node.domain or node.op_type not in RECURRENT_OPERATORS:
            continue
        names = []
        for index, _ in state_parts(node).values():
            start = operand(node, index)
            if start is not None and _is_undeclared(start):
                ctx.undeclared_state[name_of(node), index] = name_of(start)
                names.append(repr(start.name))
                node.replace_input_with(index, None)
        if names:
            meaning = (
                "the layer's state, which starts at zero"
                if not ctx.options.no_state
                else "zero in every call, as --no-state asks"
            )
            ctx.notices.append(
                f"{describe_layer(node)} reads {' and '.join(names)}, which the model doesn't "
                f"declare: taken as {meaning}."
            )


def _is_undeclared(value: ir.Value) -> bool:
    return value.producer() is None and value.const_value is None and not value.is_graph_input()

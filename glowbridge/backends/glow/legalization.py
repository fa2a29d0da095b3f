"""Legalizes a network: makes it into ONNX that Glow's importer reads correctly.

Recurrent layers are unrolled, every node is lowered by its rule, and the passes listed here then
work around Glow's faults and name the nodes.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from glowbridge.backends.glow import final_passes, naming, workarounds
from glowbridge.backends.glow.lowering import Lowered, lower
from glowbridge.backends.glow.ops import concat
from glowbridge.backends.glow.rules.reduction import reduce
from glowbridge.backends.glow.tensor import FLOAT
from glowbridge.bundle.compiled import IndexCheck
from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.cleanup import remove_dead_nodes, to_model
from glowbridge.graph.editor import add_output, append_identity
from glowbridge.graph.network import Network, describe_layer, static_shape
from glowbridge.graph.symbolic.conditions import require_fixed_shapes
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.transforms.unrolling import unroll
from glowbridge.graph.values import name_of

STATUS = "status_of_checks"  # This float output holds the entry point's error code.

_PASSES = (
    remove_dead_nodes,
    workarounds.prevent_bias_folding,
    workarounds.copy_aliased_reshapes,
    final_passes.splat_scalars,
    final_passes.axes_to_attributes,
    naming.name_nodes_and_values,
)


@dataclass(frozen=True)
class Legalized:
    """The ONNX model to give Glow, and how it relates to the user's."""

    model: ir.Model
    # These map the user's names to the file's, which lacks unused inputs and empty tensors.
    inputs: dict[str, str]
    outputs: dict[str, str]
    index_checks: tuple[IndexCheck, ...]
    has_status: bool
    wide_inputs: tuple[str, ...]  # The int64 inputs, of which Glow reads only 32 bits.


def legalize(network: Network) -> Legalized:
    """Legalizes for `compile_network`, with safe names and a STATUS output for run-time checks."""
    lowered = _lower(network)
    if lowered.guards:
        lowered.builder.layer = STATUS
        flags = [
            guard.failed.cast(FLOAT).reshape([guard.failed.size]) * guard.status.value
            for guard in lowered.guards
        ]
        add_output(lowered.builder.graph, STATUS, reduce("Max", concat(flags, 0), [0]).value)
    inputs = map(name_of, lowered.builder.graph.inputs)
    return _finish(lowered, *naming.tagged_io_names(inputs, lowered.outputs))


def legalize_for_export(network: Network) -> Network:
    """Legalizes for a Glow that the user runs, with the user's names and notices of differences."""
    lowered = _lower(network)
    inputs = map(name_of, lowered.builder.graph.inputs)
    legal = _finish(lowered, *naming.original_io_names(inputs, lowered.outputs))
    notices = [
        f"layer {layer!r} reads row 0 for an index outside its table, since Glow reports no errors"
        for layer in dict.fromkeys(check.layer for check in legal.index_checks)
    ]
    notices += [
        f"layer {layer!r} gives a number for a divisor of 0, since Glow reports no errors"
        for layer in dict.fromkeys(guard.layer for guard in lowered.guards if not guard.check)
    ]
    graph, written = network.model.graph, lowered.builder.graph
    for role, originals, names, ports in (
        ("input", graph.inputs, legal.inputs, written.inputs),
        ("output", graph.outputs, legal.outputs, written.outputs),
    ):
        shapes = {port.name: static_shape(port) for port in ports}
        for value in originals:
            name, subject = names.get(name_of(value)), f"the {role} {value.name!r}"
            if name is None:
                notices.append(f"{subject} is left out, since it is unused or empty")
            elif (name, shapes[name]) != (value.name, static_shape(value)):
                notices.append(f"{subject} is written as {name!r} of shape {list(shapes[name])}")
    states = tuple(
        replace(state, input=legal.inputs[state.input], output=legal.outputs[state.output])
        for state in network.states
        if state.input in legal.inputs
    )
    return replace(network, model=legal.model, states=states, notices=(*network.notices, *notices))


def _lower(network: Network) -> Lowered:
    if cached := [state.input for state in network.states if state.cache]:
        cause = "it is a cache, and Glow can't store at a position known only at run time"
        raise BlockedError([Blocker(f"state {cached[0]!r}", cause, "Use the built-in back end")])
    cause, remedy = "Glow compiles only fixed shapes", "The built-in back end takes such a length"
    require_fixed_shapes(network.model.graph, cause, remedy)
    nodes = network.model.graph.all_nodes()
    if quantized := next((node for node in nodes if has_trait(node, Trait.QUANTIZED)), None):
        cause = (
            "the model is quantized, and Glow's importer takes neither integer biases nor scales "
            "for each channel"
        )
        remedy = "Use --backend builtin, or give Glow the float model without --quantize"
        raise BlockedError([Blocker(describe_layer(quantized), cause, remedy)])
    return lower(unroll(network).model.graph)


def _finish(lowered: Lowered, inputs: dict[str, str], outputs: dict[str, str]) -> Legalized:
    graph = lowered.builder.graph
    wide = tuple(name_of(port) for port in graph.inputs if port.dtype == ir.DataType.INT64)
    for port in graph.inputs:
        port.name = inputs[name_of(port)]
    # Each output gets an Identity, so that the passes see it as one more consumer.
    for name, value in lowered.outputs.items():
        add_output(graph, outputs[name], append_identity(graph, value, name))
    for run in _PASSES:
        run(graph)
    model = to_model(graph)
    model.opset_imports[""], model.ir_version = final_passes.OPSET, final_passes.IR_VERSION
    checks = tuple(guard.check for guard in lowered.guards if guard.check)
    return Legalized(model, inputs, outputs, checks, bool(lowered.guards), wide)

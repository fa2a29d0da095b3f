"""Specializes a repaired model to one set of input shapes, or reports all that blocks it.

It binds the inputs and flattens the graph. Where the right batch size, sequence axis or `auto_pad`
convention isn't known in advance, it flattens several times and compares the results.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.cleanup import name_nodes, remove_dead_nodes
from glowbridge.graph.entry_points import marked_entry_points
from glowbridge.graph.length_marks import marked_ranges
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import shape_of
from glowbridge.graph.recurrence import DYNAMIC_LSTM, RECURRENT_OPERATORS
from glowbridge.graph.schemas import BLOCKER
from glowbridge.graph.state_marks import marked_states
from glowbridge.graph.values import name_of
from glowbridge.normalize.auto_pad import AutoPads, Convention
from glowbridge.normalize.batch_size import BatchSizeCheck
from glowbridge.normalize.binding import Signature, Symbol
from glowbridge.normalize.computed_lengths import ComputedBounds
from glowbridge.normalize.context import PassContext, RepairContext
from glowbridge.normalize.extensions import DYNAMIC_LSTM_NOTICE
from glowbridge.normalize.flattening import LENGTH_REFUSAL, flatten
from glowbridge.normalize.functions import check_inlined_size
from glowbridge.normalize.length_advice import Blockers, with_working_dims
from glowbridge.normalize.repair.annotations import count_contradictions, stale_annotations
from glowbridge.options import Bounds, ModelOptions

_TRIAL_SIZE = 24  # Any size will do that strides and pooling don't shrink back to 1.
_MAX_RETRIES = 64  # Each retry flattens the whole model again.


@dataclass(frozen=True)
class Specialization:
    """The result of flattening once. The layers that depend on a blocker have no shapes."""

    graph: ir.Graph
    blockers: list[Blocker]
    notices: list[str]
    pads: AutoPads
    unused_dims: list[str]  # These ranges are for no input's dimension and no computed length.

    @property
    def length_refusals(self) -> Blockers:
        found = {node.meta.get(BLOCKER): node.meta.get(LENGTH_REFUSAL) for node in self.graph}
        return {blocker: found.get(blocker) for blocker in self.blockers}


def specialize(repaired: RepairContext) -> PassContext:
    """Returns a graph in which every shape is known, or raises `BlockedError`."""
    model, options = repaired.model, repaired.options
    result = _as_declared(repaired)
    _check_dim_names(repaired, result)
    if result.blockers:

        def retry(other: ModelOptions) -> Specialization:
            return try_specialize(replace(repaired, options=other))

        lengths = lengths_in(n for x in result.graph.inputs if x.shape for n in shape_of(x))
        refusals = result.length_refusals
        blockers = with_working_dims(refusals, lengths, options, lambda o: retry(o).length_refusals)
        batch = BatchSizeCheck(model.graph, result.graph, options)
        raise BlockedError(batch.explain(blockers, lambda o: retry(o).blockers))
    return make_context(repaired, result)


def _check_dim_names(repaired: RepairContext, result: Specialization) -> None:
    """Raises for a range that nothing takes, unless a blocker may hide the layer that would."""
    if result.unused_dims and any(value.shape is None for value in result.graph.inputs):
        result = try_specialize(repaired, _TRIAL_SIZE)
    if result.unused_dims and not result.blockers:
        raise Signature(repaired.model, repaired.options).unknown_dim(result.unused_dims[0])


def _as_declared(repaired: RepairContext) -> Specialization:
    """Where ONNX's tools disagree on a layer's shape, picks the one that fits the file best.

    The evidence is the shapes that the file declares, and the shapes that later layers can take.
    """

    def conflicts(result: Specialization) -> tuple[int, int]:
        return len(result.blockers), count_contradictions(repaired, result.graph)

    best = try_specialize(repaired)
    layers = best.pads.alternatives
    # Most files were made with one tool, so first try changing all the layers together.
    tools = dict.fromkeys(tool for found in layers.values() for tool in found)
    changes = [dict.fromkeys(layers, tool) for tool in tools]
    if len(layers) > 1:
        changes += [{k: tool} for k, found in layers.items() for tool in ("specification", *found)]
    retries = 0
    for change in changes:
        if retries == _MAX_RETRIES or not any(conflicts(best)):
            break
        chosen = best.pads.chosen
        if any(chosen.get(layer, "specification") != tool for layer, tool in change.items()):
            other = try_specialize(repaired, chosen={**chosen, **change})
            best, retries = min(best, other, key=conflicts), retries + 1
    return best


def make_context(repaired: RepairContext, result: Specialization) -> PassContext:
    """Prepares a flattened graph for the remaining passes, and collects the notices so far."""
    graph = result.graph
    name_nodes(graph)
    repairs = [*repaired.notices, *stale_annotations(repaired, graph)]
    batch = BatchSizeCheck(repaired.model.graph, graph, repaired.options)
    return PassContext(
        graph,
        repaired.options,
        notices=[*repairs, *result.notices, *batch.notices()],
        states=marked_states(repaired.model.graph, graph),
        entry_points=marked_entry_points(repaired.model.graph),
        repaired=bool(repairs),
        undeclared_state=repaired.undeclared_state,
    )


def try_specialize(
    repaired: RepairContext,
    open_size: int | None = None,
    chosen: Mapping[str, Convention] | None = None,
) -> Specialization:
    """Flattens once. `open_size` is a trial size for the open dimensions other than the batch."""
    model, options = repaired.model, repaired.options
    check_inlined_size(model)
    signature = Signature(model, options)
    sequences = _sequence_symbols(model, signature)
    guesses = {symbol: 1 for symbol in signature.batch_symbols() if symbol not in sequences}
    if open_size is not None:
        guesses = dict.fromkeys(signature.open_symbols(), open_size) | guesses
    binding = signature.bind(guesses, sequences)
    pads = AutoPads(chosen or {})
    ranges = {
        name: size
        for name, size in options.dims.items()
        if isinstance(size, Bounds) and name not in signature.dim_names
    }
    bounds = ComputedBounds(ranges, marked_ranges(model), repaired.annotations, signature.dim_names)
    graph = flatten(model, binding.inputs, pads, bounds)
    remove_dead_nodes(graph)
    blockers = binding.blockers + [node.meta[BLOCKER] for node in graph if node.meta.get(BLOCKER)]
    replaced = [DYNAMIC_LSTM_NOTICE] if DYNAMIC_LSTM in _operators(model) else []
    notices = [*binding.notices, *replaced, *pads.notices.values()]
    return Specialization(
        graph, blockers, notices, pads, [n for n in ranges if n not in bounds.used]
    )


def _operators(model: ir.Model) -> set[str]:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return {node.op_type for graph in graphs for node in graph.all_nodes()}


def _sequence_symbols(model: ir.Model, signature: Signature) -> list[Symbol]:
    """Finds by trial which open leading dimensions set a recurrent layer's sequence length."""
    symbols = signature.batch_symbols()
    if not symbols or _operators(model).isdisjoint({*RECURRENT_OPERATORS, DYNAMIC_LSTM}):
        return []

    def lengths(varied: list[Symbol]) -> dict[str, int]:
        guesses = dict.fromkeys(symbols, 1) | dict.fromkeys(varied, _TRIAL_SIZE)
        inputs = signature.bind(guesses).inputs
        return _sequence_lengths(flatten(model, inputs, AutoPads(), ComputedBounds()))

    base = lengths([])

    def changes_a_length(varied: list[Symbol]) -> bool:
        return any(base.get(layer) != length for layer, length in lengths(varied).items())

    alone = [symbol for symbol in symbols if changes_a_length([symbol])]
    # Dimensions that must be equal, though they share no name, can only be changed together.
    return alone or (symbols if len(symbols) > 1 and changes_a_length(symbols) else [])


def _sequence_lengths(graph: ir.Graph) -> dict[str, int]:
    lengths = {}
    for node in graph:
        x = node.inputs[0] if node.op_type in RECURRENT_OPERATORS and node.inputs else None
        if x is not None and x.shape is not None and BLOCKER not in node.meta:
            lengths[name_of(node)] = shape_of(x)[node.attributes.get_int("layout", 0)]
    return lengths

"""Makes the first draft: the model for one set of input shapes, or all that stands in the way."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.recurrence import DYNAMIC_LSTM, RECURRENT_OPERATORS
from glowbridge.graph.schemas import BLOCKER
from glowbridge.graph.state_marks import marked_states
from glowbridge.graph.tidy import name_nodes, remove_dead_nodes
from glowbridge.graph.values import name_of
from glowbridge.normalize.auto_pad import AutoPads, Convention
from glowbridge.normalize.batch import Batch
from glowbridge.normalize.bind import Signature, Symbol
from glowbridge.normalize.draft import Draft
from glowbridge.normalize.extensions import DYNAMIC_LSTM_NOTICE
from glowbridge.normalize.functions import check_inlined_size
from glowbridge.normalize.repair.annotations import count_contradictions, stale_annotations
from glowbridge.normalize.repair.context import RepairContext
from glowbridge.normalize.sweep import sweep
from glowbridge.options import ModelOptions

_TRIAL_SIZE = 24  # any size that strides and pooling don't shrink back to 1
_MOST_RETRIES = 64  # Each sweeps the whole model again.


@dataclass(frozen=True)
class Attempt:
    """A flat graph. Each blocker leaves the layers that follow from it without shapes."""

    graph: ir.Graph
    blockers: list[Blocker]
    notices: list[str]
    pads: AutoPads


def specialize(context: RepairContext) -> Draft:
    """A draft in which every shape is a number."""
    model, options = context.model, context.options
    made = _as_declared(context)
    if made.blockers:
        batch = Batch(model.graph, made.graph, options)
        raise BlockedError(batch.explained(made.blockers, lambda o: attempt(model, o).blockers))
    return first_draft(context, made)


def _as_declared(context: RepairContext) -> Attempt:
    """Where ONNX's tools disagree on a layer's shape, take the one that fits the file best.

    The file shows its choice in the shapes that it declares, and in what later layers can take.
    """

    def misfit(made: Attempt) -> tuple[int, int]:
        return len(made.blockers), count_contradictions(context, made.graph)

    best = attempt(context.model, context.options)
    layers = best.pads.alternatives
    # One tool made most files, so all the layers are first changed together.
    tools = dict.fromkeys(tool for found in layers.values() for tool in found)
    changes = [dict.fromkeys(layers, tool) for tool in tools]
    if len(layers) > 1:
        changes += [{k: tool} for k, found in layers.items() for tool in ("specification", *found)]
    retries = 0
    for change in changes:
        if retries == _MOST_RETRIES or not any(misfit(best)):
            break
        chosen = best.pads.chosen
        if any(chosen.get(layer, "specification") != tool for layer, tool in change.items()):
            other = attempt(context.model, context.options, chosen={**chosen, **change})
            best, retries = min(best, other, key=misfit), retries + 1
    return best


def first_draft(context: RepairContext, made: Attempt) -> Draft:
    graph = made.graph
    name_nodes(graph)
    repairs = [*context.notices, *stale_annotations(context, graph)]
    batch = Batch(context.model.graph, graph, context.options)
    return Draft(
        graph,
        context.options,
        notices=[*repairs, *made.notices, *batch.notices()],
        states=marked_states(context.model.graph, graph),
        repaired=bool(repairs),
        undeclared_state=context.undeclared_state,
    )


def attempt(
    model: ir.Model,
    options: ModelOptions,
    open_size: int | None = None,
    chosen: Mapping[str, Convention] | None = None,
) -> Attempt:
    """`open_size` stands in for the dimensions that are open and no batch."""
    check_inlined_size(model)
    signature = Signature(model.graph, options)
    sequences = _sequence_symbols(model, signature)
    guesses = {symbol: 1 for symbol in signature.batch_symbols() if symbol not in sequences}
    if open_size is not None:
        guesses = dict.fromkeys(signature.open_symbols(), open_size) | guesses
    binding = signature.bind(guesses, sequences)
    pads = AutoPads(chosen or {})
    graph = sweep(model, binding.inputs, pads)
    remove_dead_nodes(graph)
    blockers = binding.blockers + [node.meta[BLOCKER] for node in graph if node.meta.get(BLOCKER)]
    replaced = [DYNAMIC_LSTM_NOTICE] if DYNAMIC_LSTM in _operators(model) else []
    return Attempt(graph, blockers, [*binding.notices, *replaced, *pads.notices.values()], pads)


def _operators(model: ir.Model) -> set[str]:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return {node.op_type for graph in graphs for node in graph.all_nodes()}


def _sequence_symbols(model: ir.Model, signature: Signature) -> list[Symbol]:
    """The open leading dimensions that set a recurrent layer's length, found by trial."""
    symbols = signature.batch_symbols()
    if not symbols or _operators(model).isdisjoint({*RECURRENT_OPERATORS, DYNAMIC_LSTM}):
        return []

    def lengths(varied: list[Symbol]) -> dict[str, int]:
        guesses = dict.fromkeys(symbols, 1) | dict.fromkeys(varied, _TRIAL_SIZE)
        return _sequence_lengths(sweep(model, signature.bind(guesses).inputs, AutoPads()))

    base = lengths([])

    def changes_a_length(varied: list[Symbol]) -> bool:
        return any(base.get(layer) != length for layer, length in lengths(varied).items())

    alone = [symbol for symbol in symbols if changes_a_length([symbol])]
    # Inputs whose dimensions must agree, though no shared name says so, only change together.
    return alone or (symbols if len(symbols) > 1 and changes_a_length(symbols) else [])


def _sequence_lengths(graph: ir.Graph) -> dict[str, int]:
    lengths = {}
    for node in graph:
        x = node.inputs[0] if node.op_type in RECURRENT_OPERATORS and node.inputs else None
        if x is not None and x.shape is not None and BLOCKER not in node.meta:
            lengths[name_of(node)] = x.shape.numpy()[node.attributes.get_int("layout", 0)]
    return lengths

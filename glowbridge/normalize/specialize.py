"""Makes the first draft: the model for one set of input shapes, or all that stands in the way."""

import logging

import onnx
import onnx_ir as ir

from glowbridge.errors import BlockedError, ModelError
from glowbridge.normalize.bind import Signature, Symbol
from glowbridge.normalize.draft import Draft
from glowbridge.normalize.functions import check_inlined_size
from glowbridge.normalize.sweep import BLOCKER, sweep
from glowbridge.normalize.tidy import name_nodes, remove_dead_nodes
from glowbridge.normalize.values import name_of
from glowbridge.options import ModelOptions
from glowbridge.recurrence import RECURRENT_OPERATORS

_TRIAL_SIZE = 24  # any size that strides and pooling don't shrink back to 1


def specialize(proto: onnx.ModelProto, options: ModelOptions) -> Draft:
    """A draft in which every shape is a number."""
    model = _parse(proto)
    signature = Signature(model.graph, options)
    sequences = _sequence_symbols(model, signature)
    guesses = {symbol: 1 for symbol in signature.batch_symbols() if symbol not in sequences}
    binding = signature.bind(guesses, sequences)
    graph = sweep(model, binding.inputs)
    remove_dead_nodes(graph)
    blockers = binding.blockers + [node.meta[BLOCKER] for node in graph if node.meta.get(BLOCKER)]
    if blockers:
        raise BlockedError(blockers)
    name_nodes(graph)
    return Draft(graph, options, notices=binding.notices)


def _parse(proto: onnx.ModelProto) -> ir.Model:
    # What the parser would log, such as an undeclared tensor, is reported as a blocker.
    log = logging.getLogger(ir.serde.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        detail = str(cause).partition("\n")[0][:200].rstrip(".")
        raise ModelError(f"the model's graph is malformed: {detail}. Export it again") from error
    finally:
        log.disabled = was_disabled
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    # The parser makes up names for unnamed nodes; their outputs' names mean more to the user.
    unnamed = {tuple(node.output) for node in proto.graph.node if not node.name}
    for node in model.graph:
        if tuple(map(name_of, node.outputs)) in unnamed:
            node.name = None
    check_inlined_size(model)
    return model


def _sequence_symbols(model: ir.Model, signature: Signature) -> list[Symbol]:
    """The open leading dimensions that set a recurrent layer's length, found by trial."""
    symbols = signature.batch_symbols()
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    operators = {node.op_type for graph in graphs for node in graph.all_nodes()}
    if not symbols or operators.isdisjoint(RECURRENT_OPERATORS):
        return []

    def lengths(varied: list[Symbol]) -> dict[str, int]:
        guesses = dict.fromkeys(symbols, 1) | dict.fromkeys(varied, _TRIAL_SIZE)
        return _sequence_lengths(sweep(model, signature.bind(guesses).inputs))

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

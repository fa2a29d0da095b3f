"""Finds out as much as possible about a model, even one that fails to normalize.

`inspect` reports the result, and a back end adds its own blockers to it, so that one run names
everything that stands in the way.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from glowbridge.core.errors import Blocker, UsageError
from glowbridge.graph.cleanup import to_model
from glowbridge.graph.custom_ops import is_custom
from glowbridge.graph.editor import detach
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import Network, shape_of
from glowbridge.graph.schemas import BLOCKER, find_schema
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.values import name_of
from glowbridge.normalize.context import RepairContext
from glowbridge.normalize.extensions import is_extension
from glowbridge.normalize.passes import run_passes
from glowbridge.normalize.random_operators import SEEDED_OPERATORS
from glowbridge.normalize.repair import repair
from glowbridge.normalize.specialization import Specialization, make_context, try_specialize
from glowbridge.options import ModelOptions

# Sizes to try for open dimensions. A window of audio doesn't fit the first.
_TRIAL_SIZES = (64, 512)
# Normalize may replace these operators once it knows the shapes.
_REPLACED = ("Identity", "Dropout", "Upsample", "Scatter", "If", "Loop", "Scan", "Compress")


@dataclass(frozen=True)
class Analysis:
    """What is known of a model, and what blocks it.

    If there are blockers, `network` serves only for a back end to find its own. It then has trial
    sizes for open dimensions, and lacks the `unshaped` layers, whose shapes are unknown.
    """

    options: ModelOptions
    network: Network
    inputs: Sequence[ir.Value]  # These have no trial sizes, so their shapes may be open.
    outputs: Sequence[ir.Value]
    notices: Sequence[str]
    blockers: Sequence[Blocker] = ()
    unshaped: Sequence[ir.Node] = ()


def analyze_network(network: Network, options: ModelOptions) -> Analysis:
    """Returns the analysis of a model that did normalize."""
    graph = network.model.graph
    return Analysis(options, network, graph.inputs, graph.outputs, network.notices)


def analyze_blocked(
    proto: onnx.ModelProto, options: ModelOptions, blockers: Sequence[Blocker]
) -> Analysis:
    """Returns the analysis of a model that normalize refused with `blockers`."""
    repaired = repair(proto, options)
    source, result = repaired.model.graph, try_specialize(repaired)
    inputs = _io_values(result.graph.inputs, source.inputs, repaired)
    outputs = _io_values(result.graph.outputs, source.outputs, repaired)
    notices = [*repaired.notices, *result.notices]
    if any(value.shape is None for value in result.graph.inputs):
        result = _with_trial_sizes(repaired)
    unshaped = [*_unshaped_layers(result.graph, source)]
    network = _shaped_part(repaired, result)
    return Analysis(options, network, inputs, outputs, notices, blockers, unshaped)


def _with_trial_sizes(repaired: RepairContext) -> Specialization:
    tried = []
    for size in _TRIAL_SIZES:
        tried.append(try_specialize(repaired, size))
        if not tried[-1].blockers:
            break
    return min(tried, key=lambda result: len(result.blockers))


def _io_values(
    found: Sequence[ir.Value], declared: Sequence[ir.Value], repaired: RepairContext
) -> list[ir.Value]:
    """Returns inputs or outputs with their inferred types, or else with the declared ones."""
    written = {
        value.name: (value.type, repaired.annotations.get(name_of(value), value.shape))
        for value in declared
    }
    described = []
    for value in found:
        kind, shape = written[value.name] if value.shape is None else (value.type, value.shape)
        described.append(ir.Value(name=value.name, type=kind, shape=shape))
    return described


def _unshaped_layers(graph: ir.Graph, source: ir.Graph) -> Iterator[ir.Node]:
    """Yields the layers after a blocker that a back end will meet, whatever their shapes are."""
    originals = {value.name: node for node in source.all_nodes() for value in node.outputs}
    foldable: set[ir.Value] = set()
    for node in graph:
        if BLOCKER not in node.meta:
            continue
        operands = [value for value in node.inputs if value and value.const_value is None]
        if has_trait(node, Trait.READS_SHAPE) or (
            foldable.issuperset(operands) and not node.meta[BLOCKER]
        ):
            foldable.update(node.outputs)
        elif node.inputs and not _is_replaced(node.op_type):
            name = next(filter(None, map(name_of, node.outputs)))
            layer = originals.get(name) or ir.node(node.op_type, [], name=name)
            if not (is_extension(layer) or is_custom(layer)):
                yield layer


def _is_replaced(operator: str) -> bool:
    newest: Any = find_schema(operator, onnx.defs.onnx_opset_version())
    is_function = newest is not None and bool(newest.all_function_opset_versions)
    return (
        is_function
        or operator in {*_REPLACED, *SEEDED_OPERATORS}
        or "Sequence" in operator
        or "Optional" in operator
    )


def _shaped_part(repaired: RepairContext, result: Specialization) -> Network:
    """Returns a network of the layers whose shapes are known."""
    graph = result.graph
    if not result.blockers:
        with suppress(UsageError):  # A `--state` pair may not fit the trial sizes.
            return run_passes(make_context(repaired, result))
    placeholders = [node for node in graph if BLOCKER in node.meta]
    wanted = [*graph.outputs, *(value for node in placeholders for value in node.inputs if value)]
    for values, kept in ((graph.inputs, [*graph.inputs]), (graph.outputs, wanted)):
        values.clear()
        shaped = (v for v in dict.fromkeys(kept) if v.shape is not None and v.const_value is None)
        values.extend(shaped)
    dropped = [node for node in graph if all(value.shape is None for value in node.outputs)]
    for node in dropped:
        detach(node)
    graph.remove(dropped)
    lengths = lengths_in(n for value in graph.inputs for n in shape_of(value))
    return Network(to_model(graph), lengths=tuple(lengths))

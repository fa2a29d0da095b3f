"""Records the range of each run-time length in an ONNX model's metadata, since ONNX has only names.

A normalized model then compiles again without `--dim`.
"""

import json
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.graph.lengths import Length, lengths_in
from glowbridge.graph.network import is_open, shape_of
from glowbridge.options import Bounds, parse_model_options

_RANGES = "glowbridge.dims"  # a JSON object, such as {"seq": "1..256"}


def lengths_of(graph: ir.Graph) -> list[Length]:
    """Returns all the lengths in a graph's shapes, those that it computes included."""
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return lengths_in({size for value in values if is_open(value) for size in shape_of(value)})


def mark_lengths(model: onnx.ModelProto, graph: ir.Graph) -> None:
    """Writes the ranges of the lengths in `graph` into `model`, which is its serialized form."""
    mark_ranges(model, {x.name: Bounds(x.low, x.high) for x in lengths_of(graph)})


def mark_ranges(model: onnx.ModelProto, ranges: Mapping[str, Bounds]) -> None:
    if texts := {name: str(bounds) for name, bounds in ranges.items()}:
        model.metadata_props.add(key=_RANGES, value=json.dumps(texts))


def marked_ranges(model: ir.Model) -> dict[str, Bounds]:
    try:
        dims = parse_model_options(dim=json.loads(model.metadata_props.get(_RANGES, "{}"))).dims
    except (ValueError, RecursionError, UsageError) as error:
        raise ModelError(f"the model's metadata {_RANGES} is damaged. Export it again") from error
    return {name: size for name, size in dims.items() if isinstance(size, Bounds)}

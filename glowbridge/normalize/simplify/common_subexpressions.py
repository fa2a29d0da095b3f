"""Common subexpression elimination: merges the nodes that compute the same from the same inputs."""

from collections.abc import Hashable

import onnx_ir as ir

from glowbridge.graph.editor import redirect
from glowbridge.graph.network import NO_NEGATIVE_INDICES, constant_of
from glowbridge.graph.schemas import anonymous_proto
from glowbridge.graph.traits import Trait, has_trait

_SMALL = 64  # Constants of up to this many elements are compared by content.


def eliminate_common_subexpressions(graph: ir.Graph) -> None:
    seen: dict[Hashable, ir.Node] = {}
    for node in graph:
        if has_trait(node, Trait.RANDOM):
            continue
        is_strict = NO_NEGATIVE_INDICES in node.metadata_props
        key = anonymous_proto(node).SerializeToString(), is_strict, *map(_identity, node.inputs)
        first = seen.setdefault(key, node)
        # Two layers that each define a computed length have to stay apart.
        if first is not node and first.outputs[0].shape == node.outputs[0].shape:
            for repeated, original in zip(node.outputs, first.outputs, strict=True):
                redirect(repeated, original)


def _identity(value: ir.Value | None) -> Hashable:
    content = constant_of(value)
    if content is None or content.size > _SMALL:
        return value
    return content.dtype.name, content.shape, content.tobytes()

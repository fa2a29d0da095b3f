"""Computes once what several nodes compute from the same operands."""

from collections.abc import Hashable

import onnx_ir as ir

from glowbridge.network import NO_NEGATIVE_INDICES, constant_of
from glowbridge.normalize.builder import is_random
from glowbridge.normalize.draft import Draft
from glowbridge.normalize.schemas import anonymous_proto
from glowbridge.normalize.values import redirect

_SMALL = 64  # constants of up to this many elements are compared by content


def merge_duplicates(draft: Draft) -> None:
    seen: dict[Hashable, ir.Node] = {}
    for node in draft.graph:
        if is_random(node):
            continue
        is_strict = NO_NEGATIVE_INDICES in node.metadata_props
        key = anonymous_proto(node).SerializeToString(), is_strict, *map(_identity, node.inputs)
        first = seen.setdefault(key, node)
        if first is not node:
            for repeated, original in zip(node.outputs, first.outputs, strict=True):
                redirect(repeated, original)


def _identity(value: ir.Value | None) -> Hashable:
    content = constant_of(value)
    if content is None or content.size > _SMALL:
        return value
    return content.dtype.name, content.shape, content.tobytes()

"""Finds a layer that depends on the signal's length, by comparing a model at two lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import onnx_ir as ir

from glowbridge.core.errors import Blocker
from glowbridge.graph.network import Network, constant_of, describe_layer, shape_of
from glowbridge.normalize.stream.layers import cannot_stream
from glowbridge.normalize.stream.network import trace_network
from glowbridge.normalize.stream.patterns import are_close

_DEPENDS = cannot_stream("what it computes depends on the length of the whole signal")


def dependence_on_length(
    wholes: Sequence[Network], steps: Sequence[Network], axes: Mapping[str, int]
) -> Blocker | None:
    """Returns None only if both whole-signal networks have step networks, and those are equal."""
    subject = "the model"
    if len(steps) == len(wholes):
        pairs = zip_longest(*(network.model.graph for network in steps))
        node = next((b or a for a, b in pairs if not (a and b and _are_same(a, b))), None)
        first, second = (network.stream and network.stream.outputs for network in steps)
        if node is None and first == second:
            return None
        subject = subject if node is None else describe_layer(node)
    for (_, one), (node, other) in zip(*(_layers(x, axes) for x in wholes), strict=False):
        if one != other:
            subject = describe_layer(node)
            break
    return Blocker(subject, _DEPENDS.cause, _DEPENDS.remedy)


def _layers(whole: Network, axes: Mapping[str, int]) -> list[tuple[ir.Node, object]]:
    """Returns what each layer does along time, in terms that don't mention the length."""
    _, timeline = trace_network(whole, axes)
    return [
        (node, (replace(layer, input=replace(layer.input, size=0)), timeline.extra(time)))
        for node, layer in timeline.layers.items()
        for time in [timeline.times[node.outputs[0]]]
    ]


def _are_same(a: ir.Node, b: ir.Node) -> bool:
    if (a.op_type, a.attributes.keys(), len(a.inputs)) != (
        b.op_type,
        b.attributes.keys(),
        len(b.inputs),
    ):
        return False
    for name, attribute in a.attributes.items():
        if attribute.type != ir.AttributeType.GRAPH and str(attribute) != str(b.attributes[name]):
            return False
    return all(map(_have_same_content, a.inputs, b.inputs))


def _have_same_content(a: ir.Value | None, b: ir.Value | None) -> bool:
    if a is None or b is None:
        return a is b
    one, other = constant_of(a), constant_of(b)
    if one is None or other is None:
        return one is other and shape_of(a) == shape_of(b)
    return one.shape == other.shape and bool(are_close(one, other).all())

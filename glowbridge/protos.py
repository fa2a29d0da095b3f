"""Readings of the ONNX message that several stages share."""

from collections.abc import Iterable, Iterator

import onnx


def layer_name(node: onnx.NodeProto) -> str:
    """The user knows a layer that has no name by its output's."""
    return node.name or next(filter(None, node.output), node.op_type)


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of the graphs inside them."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk(graph.node)

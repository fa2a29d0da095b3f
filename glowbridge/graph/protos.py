"""Readings of the ONNX message that several stages share."""

from collections.abc import Collection, Iterable, Iterator, Mapping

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


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's operands, and what its branches and bodies take from around them."""
    yield from node.input
    for attribute in node.attribute:
        for body in (attribute.g, *attribute.graphs):
            own = {value.name for value in (*body.input, *body.initializer)}
            own.update(name for inner in body.node for name in inner.output)
            used = [name for inner in body.node for name in reads(inner)]
            used += [value.name for value in body.output]
            yield from (name for name in used if name not in own)


def upstream(
    graph: onnx.GraphProto,
    names: Iterable[str],
    carried: Mapping[str, str] | None = None,
    starts: Collection[str] = (),
) -> set[str]:
    """These tensors and all that they are computed from, going back no further than `starts`.

    An input in `carried` is computed from the output that it maps to, in the call before.
    """
    writers = {name: node for node in graph.node for name in node.output if name not in starts}
    reached, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) and name not in reached:
            reached.add(name)
            if name in writers:
                pending += reads(writers[name])
            elif carried and name in carried:
                pending.append(carried[name])
    return reached

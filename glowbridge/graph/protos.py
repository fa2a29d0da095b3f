"""Helpers that read and edit ONNX's protobuf messages directly.

They serve the stages that work on the model as the user gave it, such as the front end and the
references. The normalized network is an `onnx_ir` graph instead.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from glowbridge.graph.traversal import reachable


def layer_name(node: onnx.NodeProto) -> str:
    """Returns the node's name. A node without one goes by the name of its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk(graph.node)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the names of a node's inputs, and of the outer values that its subgraphs capture."""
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
    """Returns these tensors and all that they are computed from, stopping at `starts`.

    `carried` maps a state input to the output that feeds it from the previous call.
    """
    sources: dict[str, Iterable[str]] = {name: [out] for name, out in (carried or {}).items()}
    for node in graph.node:
        sources |= dict.fromkeys(set(node.output).difference(starts), tuple(reads(node)))
    return reachable(names, lambda name: sources.get(name, ()) if name else ()) - {""}


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def expose(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    """Adds the named tensors to the graph's outputs, unless they are there already."""
    present = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)


def set_nodes(graph: onnx.GraphProto | onnx.FunctionProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replaces the graph's nodes with `nodes`, which may include some of its own."""
    copies = onnx.GraphProto(node=nodes).node
    del graph.node[:]
    graph.node.extend(copies)


class NodeEmitter:
    """Inserts nodes into an ONNX message, for models that must be run as the user gave them.

    Such a model has no shapes to rely on, so `builder.py` and `editor.py` don't apply to it.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.count = 0  # of the names that were handed out
        self.nodes: list[onnx.NodeProto] = []

    def new_name(self) -> str:
        self.count += 1
        return f"{self._prefix}{self.count}"

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Emits a node, and returns the name of its one output."""
        output = self.new_name()
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, content: ArrayLike, dtype: DTypeLike) -> str:
        return self("Constant", value=numpy_helper.from_array(np.array(content, dtype)))

    def visit(self, graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
        """Yields each node of `graph`. What the caller emits meanwhile goes in before that node."""
        outer, self.nodes = self.nodes, []
        for node in graph.node:
            yield node
            self.nodes.append(node)
        set_nodes(graph, self.nodes)
        self.nodes = outer

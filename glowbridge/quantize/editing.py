"""Edits a copy of a normalized graph."""

from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from glowbridge.graph.network import Network
from glowbridge.graph.schemas import BASE_OPSET


def editable_copy(network: Network) -> ir.Graph:
    """A graph as the passes of normalize have it, whose constants are not yet initializers."""
    graph = network.model.graph.clone()
    graph.initializers.clear()
    for node in graph.all_nodes():
        node.version = graph.opset_imports[node.domain]
    return graph


def new_node(
    operator: str,
    operands: Sequence[ir.Value | None],
    name: str,
    shape: Sequence[int],
    dtype: ir.DataType = ir.DataType.FLOAT,
    **attributes: Any,
) -> ir.Node:
    """A node that is in no graph yet. Its result has its name."""
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
    return ir.node(operator, operands, attributes, outputs=[result], version=BASE_OPSET, name=name)


def insert_before(reader: ir.Node, node: ir.Node) -> ir.Value:
    reader.prepend(node)
    return node.outputs[0]


def insert_after(value: ir.Value, nodes: Sequence[ir.Node]) -> None:
    """Put nodes where `value`, an input or a result, has just become known."""
    assert value.graph is not None
    if producer := value.producer():
        producer.append(nodes)
    else:
        next(iter(value.graph)).prepend(nodes)


def take_over(old: ir.Value, new: ir.Value, but: Collection[ir.Node] = ()) -> None:
    """Let `new` serve the readers of `old`, and stand for it among the graph's outputs."""
    for node, index in old.uses():
        if node not in but:
            node.replace_input_with(index, new)
    if old.is_graph_output():
        assert old.graph is not None
        outputs = old.graph.outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new
        old.name, new.name = f"{old.name}/inner", old.name

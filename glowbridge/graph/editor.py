"""Edits a graph in place: makes nodes, inserts them, and reconnects their consumers.

Every pass that changes an existing graph uses these functions. The caller states each new value's
shape and type. To make a whole graph, with shape inference and constant folding, use `builder.py`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from glowbridge.graph.network import Network, shape_of, to_ir_shape
from glowbridge.graph.schemas import BASE_OPSET


def editable_copy(network: Network) -> ir.Graph:
    """Copies the network's graph for editing. `cleanup.to_model` makes it a model again.

    The copy shares the weights, which are plain constants in it instead of initializers.
    """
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
    dtype: ir.DataType | None = ir.DataType.FLOAT,
    **attributes: Any,
) -> ir.Node:
    """Makes a node that is in no graph yet. Its one output has the node's name."""
    result = ir.val(name, dtype, to_ir_shape(shape))
    return ir.node(operator, operands, attributes, outputs=[result], version=BASE_OPSET, name=name)


def derived_node(
    origin: ir.Node,
    operator: str,
    operands: Sequence[ir.Value | None],
    dtype: DTypeLike | None = None,
    attributes: Mapping[str, Any] | None = None,
    shape: Sequence[int] | None = None,
) -> ir.Node:
    """Makes a node that does part of the work of `origin`, and is in no graph yet.

    It inherits the name and metadata, so that reports attribute it to the same layer. Its outputs
    are like those of `origin`, unless `shape` (of a single output) or `dtype` is given.
    """
    shapes = [*map(shape_of, origin.outputs)] if shape is None else [shape]
    element = origin.outputs[0].dtype if dtype is None else ir.DataType.from_numpy(np.dtype(dtype))
    outputs = [ir.val(None, element, to_ir_shape(each)) for each in shapes]
    node = ir.node(operator, operands, attributes, outputs=outputs, name=origin.name)
    node.version = origin.version
    node.meta.update(origin.meta)
    node.metadata_props.update(origin.metadata_props)
    return node


def insert_before(consumer: ir.Node, node: ir.Node) -> ir.Value:
    """Inserts `node` before `consumer`, and returns its first output."""
    consumer.prepend(node)
    return node.outputs[0]


def insert_after(value: ir.Value, nodes: Sequence[ir.Node]) -> None:
    """Inserts nodes after the producer of `value`, or at the start if it is a graph input."""
    assert value.graph is not None
    if producer := value.producer():
        producer.append(nodes)
    else:
        next(iter(value.graph)).prepend(nodes)


def append_identity(graph: ir.Graph, value: ir.Value, name: str | None = None) -> ir.Value:
    """Appends an Identity of `value`, and returns its output."""
    [copy] = ir.node("Identity", [value], version=BASE_OPSET, name=name, graph=graph).outputs
    copy.type, copy.shape = value.type, value.shape
    return copy


def add_output(graph: ir.Graph, name: str, value: ir.Value) -> None:
    """Makes `value` an output called `name`, through an Identity if it has another role already."""
    is_same_input = value.is_graph_input() and value.name == name
    if not is_same_input and (value.producer() is None or value.is_graph_output()):
        value = append_identity(graph, value, name)
    value.name = name
    graph.outputs.append(value)


def set_operand(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Sets an input of the node, even one past the end of those that it has."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def redirect(old: ir.Value, new: ir.Value, skip: Collection[ir.Node] = ()) -> None:
    """Makes the consumers of `old`, other than `skip`, read `new`. Graph outputs don't change."""
    for node, index in old.uses():
        if node not in skip:
            node.replace_input_with(index, new)


def replace_value(old: ir.Value, new: ir.Value, skip: Collection[ir.Node] = ()) -> None:
    """Like `redirect`, but if `old` is a graph output, `new` also takes its place and its name."""
    redirect(old, new, skip)
    if old.is_graph_output():
        assert old.graph is not None
        outputs = old.graph.outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new
        old.name, new.name = f"{old.name}/inner", old.name


def replace_node(node: ir.Node, result: ir.Value) -> None:
    """Removes a node with one output. `result` takes over that output's name and all its uses."""
    assert node.graph is not None
    result.name = node.outputs[0].name
    node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def detach(node: ir.Node) -> None:
    """Disconnects a discarded node, so that it no longer counts as a use of its inputs."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)

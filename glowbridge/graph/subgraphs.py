"""Handles the outer values that the subgraphs of If, Loop and Scan capture.

In ONNX a subgraph reads outer values implicitly. While passes run, the captures are explicit: they
are extra inputs of the node and of its subgraphs, so no pass has to look inside.
"""

from collections.abc import Mapping

import onnx_ir as ir

from glowbridge.graph.editor import set_operand

CONTROL_OPERATORS = frozenset({"If", "Loop", "Scan"})
_CAPTURES = "captures"  # This `meta` key holds how many of the node's inputs are captures.


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def outer_values(graph: ir.Graph) -> list[ir.Value]:
    """Returns the values that the graph reads, at any depth, but doesn't define."""
    nodes = list(graph.all_nodes())
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    own = {value for inner in graphs for value in inner.inputs}
    own.update(value for node in nodes for value in node.outputs)
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    return [value for value in read if value is not None and value not in own]


def substitute(graph: ir.Graph, replacements: Mapping[ir.Value, ir.Value | None]) -> None:
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value in replacements:
                node.replace_input_with(index, replacements[value])


def value_like(like: ir.Value) -> ir.Value:
    """Makes a new value with the same name, type and shape."""
    return ir.Value(name=like.name, type=like.type, shape=like.shape)


def lift_captures(node: ir.Node) -> None:
    """Makes the values that the node's subgraphs capture into explicit inputs."""
    captures = list(dict.fromkeys(v for graph in subgraphs(node) for v in outer_values(graph)))
    for graph in subgraphs(node):
        parameters = {value: value_like(value) for value in captures}
        substitute(graph, parameters)
        graph.inputs.extend(parameters.values())
        # The names are distinct, so that two nodes which serialize equally are equal.
        for index, value in enumerate(graph.inputs):
            value.name = f"{graph.name}/input{index}"
    for value in captures:
        set_operand(node, len(node.inputs), value)
    node.meta[_CAPTURES] = len(captures)


def restore_captures(node: ir.Node) -> None:
    """Undoes `lift_captures`, which makes the node plain ONNX again."""
    if count := node.meta.pop(_CAPTURES, 0):
        for graph in subgraphs(node):
            captures = reversed(node.inputs[-count:])
            substitute(graph, {graph.inputs.pop(): value for value in captures})
        node.resize_inputs(len(node.inputs) - count)


def copy_subgraphs(node: ir.Node, copies: Mapping[ir.Value, ir.Value]) -> None:
    """Gives a copied node its own subgraphs, which capture the `copies` of the outer values.

    The node's captures must be implicit, as in plain ONNX.
    """
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph().clone(allow_outer_scope_values=True)
            substitute(graph, copies)
            for inner in graph.all_nodes():
                inner.version = node.version
            node.attributes[name] = ir.AttrGraph(name, graph)

"""How If, Loop and Scan hold their subgraphs while the passes work.

In ONNX a subgraph reads the values around it unannounced. In a draft it is closed: those values
are further operands of its node and further inputs of its own, so no pass has to look inside.
"""

from collections.abc import Mapping

import onnx_ir as ir

from glowbridge.graph.editor import set_operand

CONTROL_OPERATORS = frozenset({"If", "Loop", "Scan"})
_CAPTURES = "captures"  # the key in a closed node's `meta`: how many operands were added


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def outer_values(graph: ir.Graph) -> list[ir.Value]:
    """What the graph, at any depth, reads and doesn't define."""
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
    """A subgraph's input of the same type and shape."""
    return ir.Value(name=like.name, type=like.type, shape=like.shape)


def lift_captures(node: ir.Node) -> None:
    captures = list(dict.fromkeys(v for graph in subgraphs(node) for v in outer_values(graph)))
    for graph in subgraphs(node):
        parameters = {value: value_like(value) for value in captures}
        substitute(graph, parameters)
        graph.inputs.extend(parameters.values())
        # Distinct names, so that two nodes that are written out alike are alike.
        for index, value in enumerate(graph.inputs):
            value.name = f"{graph.name}/input{index}"
    for value in captures:
        set_operand(node, len(node.inputs), value)
    node.meta[_CAPTURES] = len(captures)


def restore_captures(node: ir.Node) -> None:
    """Make a closed node plain ONNX again."""
    if count := node.meta.pop(_CAPTURES, 0):
        for graph in subgraphs(node):
            captures = reversed(node.inputs[-count:])
            substitute(graph, {graph.inputs.pop(): value for value in captures})
        node.resize_inputs(len(node.inputs) - count)


def copy_subgraphs(node: ir.Node, copies: Mapping[ir.Value, ir.Value]) -> None:
    """Give a copy of an open node subgraphs of its own, which read the `copies` of outer values."""
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph().clone(allow_outer_scope_values=True)
            substitute(graph, copies)
            for inner in graph.all_nodes():
                inner.version = node.version
            node.attributes[name] = ir.AttrGraph(name, graph)

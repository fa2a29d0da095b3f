"""Inlines the functions and branches that contain given layers, in an ONNX model.

`model_edits.py` needs a recurrent layer in the main graph to make its state an input. This shares
no code with the compiler's own inlining.
"""

from collections.abc import Collection, Iterable, Mapping

import onnx
from onnx import helper

from glowbridge.graph.protos import layer_name, set_nodes, walk


def inline_layers(model: onnx.ModelProto, layers: Collection[str]) -> None:
    """Inline the calls and branches that contain the named layers.

    A layer's name starts with the names of the calls around it. State is lifted only from a branch
    that is always taken, so that branch replaces its `If`.
    """
    functions = {(function.domain, function.name): function for function in model.functions}
    pending, done = list(reversed(model.graph.node)), []
    while pending:
        node = pending.pop()
        function, prefix = functions.get((node.domain, node.op_type)), f"{layer_name(node)}/"
        branches = [a.g for a in node.attribute if node.op_type == "If" and _contains(a.g, layers)]
        if function and any(f"{name}/".startswith(prefix) for name in layers):
            pending += reversed(_call(node, function, prefix))
        elif len(branches) == 1:
            model.graph.initializer.extend(branches[0].initializer)
            results = (value.name for value in branches[0].output)
            pending += reversed([*branches[0].node, *_copies(results, node.output)])
        else:
            done.append(node)
    set_nodes(model.graph, done)


def _contains(branch: onnx.GraphProto, layers: Collection[str]) -> bool:
    names = {layer_name(node) for node in walk(branch.node)}
    return any(layer == name or layer.startswith(f"{name}/") for layer in layers for name in names)


def _call(call: onnx.NodeProto, function: onnx.FunctionProto, prefix: str) -> list[onnx.NodeProto]:
    """The nodes that replace one call of a function."""
    given = dict(zip(function.input, call.input, strict=False))
    operands = dict.fromkeys(["", *function.input], "") | given
    arguments = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    body = onnx.GraphProto(node=function.node)
    _bind(body, prefix, operands, arguments)
    results = [operands.get(name, prefix + name) for name in function.output]
    for node in body.node:
        if results[0] in node.output:  # The compiler names this layer after the call.
            node.name = layer_name(call)
    return [*body.node, *_copies(results, call.output)]


def _bind(
    graph: onnx.GraphProto,
    prefix: str,
    operands: Mapping[str, str],
    arguments: Mapping[str, onnx.AttributeProto],
) -> None:
    """Prefix the names in a function's body, and substitute the call's operands and attributes."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = operands.get(value.name, prefix + value.name)
    for tensor in graph.initializer:
        tensor.name = prefix + tensor.name
    for node in graph.node:
        node.name = prefix + layer_name(node)
        node.input[:] = [operands.get(name, prefix + name) for name in node.input]
        node.output[:] = [name and prefix + name for name in node.output]
        for attribute in list(node.attribute):
            name, argument = attribute.name, attribute.ref_attr_name
            if argument in arguments:
                attribute.CopyFrom(arguments[argument])
                attribute.name = name
            elif argument:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g, prefix, operands, arguments)


def _copies(results: Iterable[str], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    pairs = zip(results, outputs, strict=False)
    return [helper.make_node("Identity", [a], [b], f"{b} (copy)") for a, b in pairs if b and a != b]

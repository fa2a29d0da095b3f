"""Finishes an edited graph, so that it is a valid ONNX model again.

`to_model` removes dead nodes, makes initializers of the constants, and makes every name unique.
Each stage that rewrites the graph ends with it.
"""

from collections import Counter
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from glowbridge.graph.custom_ops import is_custom
from glowbridge.graph.editor import detach
from glowbridge.graph.schemas import BASE_OPSET, schema_of
from glowbridge.graph.streams import is_history
from glowbridge.graph.subgraphs import restore_captures, subgraphs
from glowbridge.graph.values import is_used, name_of
from glowbridge.graph.weight_store import store_weights

_IR_VERSION = 10  # This is the IR version that goes with opset 21.


class UniqueNames:
    """Hands out unique names, by appending a number to any name that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def claim(self, preferred: str) -> str:
        name = preferred
        while name in self._taken:
            self._counts[preferred] += 1
            name = f"{preferred}_{self._counts[preferred]}"
        self._taken.add(name)
        return name


def remove_dead_nodes(graph: ir.Graph) -> None:
    dead = []
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            detach(node)
            dead.append(node)
    graph.remove(dead)


def name_nodes(graph: ir.Graph) -> None:
    names = UniqueNames()
    for node in graph.all_nodes():
        node.name = names.claim(name_of(node))


def to_model(graph: ir.Graph) -> ir.Model:
    """Cleans up the graph, and wraps it in a model that imports the opsets that its nodes need."""
    remove_dead_nodes(graph)
    name_nodes(graph)
    value_names = UniqueNames(map(name_of, (*graph.inputs, *graph.outputs)))
    opsets = graph.opset_imports
    opsets[""] = BASE_OPSET
    for node in graph.all_nodes():
        restore_captures(node)
        for port in (v for inner in subgraphs(node) for v in (*inner.inputs, *inner.outputs)):
            port.name = value_names.claim(name_of(port))
        opsets[node.domain] = max(opsets.get(node.domain, 0), node.version or 0)
        for index, value in enumerate(node.inputs):
            if value is not None and value.const_value is not None and not value.is_initializer():
                value.name = value_names.claim(value.name or f"{node.name}/operand{index}")
                graph.register_initializer(value)
        _name_outputs(node, value_names)
    for node in graph.all_nodes():
        node.version = None  # The model's opset imports now apply to every node.
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    version = max(_IR_VERSION, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))
    store_weights(graph)
    return ir.Model(graph, ir_version=version, producer_name="glowbridge")


def _name_outputs(node: ir.Node, names: UniqueNames) -> None:
    """Names the node's outputs. An unused optional one gets no name, so that it isn't computed."""
    option = onnx.defs.OpSchema.FormalParameterOption.Optional
    formal = () if is_history(node) or is_custom(node) else schema_of(node).outputs
    optional = {index for index, output in enumerate(formal) if output.option == option}
    if node.attributes.get_int("training_mode", 0):  # A training batch norm must name all three.
        optional = set()
    for index, output in enumerate(node.outputs):
        if index in optional and not is_used(output):
            output.name = ""
        elif not output.is_graph_output():
            output.name = names.claim(output.name or name_of(node))
    while not node.outputs[-1].name:
        node.resize_outputs(len(node.outputs) - 1)

"""Names the tensors and nodes of the legalized graph.

Glow changes some names and derives others. These survive that, so its header and its error messages
can be traced back to the user's tensors and layers.
"""

import re
from collections.abc import Iterable

import onnx_ir as ir

from glowbridge.backends.glow.lowering import LAYER
from glowbridge.graph.cleanup import UniqueNames
from glowbridge.graph.network import describe_layer
from glowbridge.graph.values import name_of

_MAX_NAME_LENGTH = 48
# Glow names the nodes that it derives after ours, with a prefix or a suffix added.
_NODE_TAG = re.compile(r"gbn(\d{1,9})_")
_UNKNOWN_OPERATOR = re.compile(r"load operator (\w+)")


def _short_name(name: str) -> str:
    """Shortens a name to something recognizable. It avoids `__`, which has a meaning to Glow."""
    return "_".join(re.findall("[A-Za-z0-9]+", name))[-_MAX_NAME_LENGTH:].strip("_") or "x"


def tagged_io_names(inputs: Iterable[str], outputs: Iterable[str]) -> list[dict[str, str]]:
    """Maps the inputs and the outputs to names that can't clash with any of Glow's."""
    return [
        {name: f"{role}{index}_{_short_name(name)}" for index, name in enumerate(names)}
        for role, names in (("input", inputs), ("output", outputs))
    ]


def original_io_names(inputs: Iterable[str], outputs: Iterable[str]) -> list[dict[str, str]]:
    """Keeps the user's names, but numbers one that Glow would mangle into an earlier one."""
    spellings = UniqueNames()

    def distinct(name: str) -> str:
        spelling = re.sub(rb"\W", b"_", name.encode()).decode()
        return name + spellings.claim(spelling).removeprefix(spelling)

    return [{name: distinct(name) for name in names} for names in (inputs, outputs)]


def name_nodes_and_values(graph: ir.Graph) -> None:
    """Numbers the nodes, and names their constants and outputs after them."""
    for index, node in enumerate(graph):
        node.name = f"gbn{index}_{_short_name(name_of(node.meta.get(LAYER, node)))}"
        for place, value in enumerate(node.inputs):
            if value is not None and value.const_value is not None:
                value.name = f"{node.name}_c{place}"
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = f"{node.name}_out"


def layer_in(text: str, graph: ir.Graph) -> str | None:
    """Returns the user's layer for the first node, or else the operator, that `text` mentions."""
    nodes = list(graph)
    suspects = [
        nodes[int(number)] for number in _NODE_TAG.findall(text) if int(number) < len(nodes)
    ]
    if unknown := _UNKNOWN_OPERATOR.search(text):
        suspects += [node for node in nodes if node.op_type == unknown[1]]
    return next((describe_layer(node.meta[LAYER]) for node in suspects if LAYER in node.meta), None)

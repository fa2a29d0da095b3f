"""What the graph shows of a token input and a score output."""

from glowbridge.network import Network, static_shape

# These move the values of their first input about, and leave them as they are.
_MOVES = frozenset(
    {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Transpose", "Unsqueeze"}
)


def embedding_rows(network: Network, name: str) -> int | None:
    """The size of the smallest table that this input's values index; None if they index none."""
    pending = [value for value in network.model.graph.inputs if value.name == name]
    sizes = []
    while pending:
        for node, place in pending.pop().uses():
            table = node.inputs[0]
            if node.op_type == "Gather" and place == 1 and table is not None:
                sizes.append(static_shape(table)[node.attributes.get_int("axis", 0)])
            elif node.op_type in _MOVES and place == 0:
                pending += node.outputs
    return min(sizes, default=None)


def is_softmax(network: Network, name: str) -> bool:
    node = next(value for value in network.model.graph.outputs if value.name == name).producer()
    while node is not None and node.op_type in _MOVES and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Softmax"

"""Static queries on a text model's graph, such as which inputs index an embedding.

They complement `probe.py`, which learns about the model by running it.
"""

from collections.abc import Iterator

import onnx_ir as ir

from glowbridge.graph.network import Network, constant_of, static_shape
from glowbridge.graph.traits import RESHAPES, operator_info
from glowbridge.graph.traversal import reachable
from glowbridge.graph.values import is_used, name_of

# These operators rearrange the values of their first input, and don't compute new ones.
_MOVEMENT = RESHAPES | {"Cast", "Clip", "Expand", "Gather", "Pad", "Slice", "Split", "Transpose"}
_ROUNDS = frozenset({"Ceil", "Floor", "Hardmax", "Round", "Sign"})
_SUMS = frozenset({"Add", "Sum"})


def quantizes_activations(network: Network) -> bool:
    """Whether the graph quantizes any tensor while it runs, and not only its weights."""
    return any(operator_info(node).output_scale is not None for node in network.model.graph)


def dynamic_qparams(network: Network) -> set[str]:
    """The names of the scales and zero points that dynamic quantization computes from the data."""
    return {
        str(value.name)
        for node in network.model.graph
        if node.op_type == "QuantizeLinear"
        for value in node.inputs[1:]
        if value is not None and value.producer() is not None
    }


def label_scores(network: Network) -> list[str]:
    """The last float tensors before each output that is discrete, as after an argmax."""

    def is_discrete(value: ir.Value | None) -> bool:
        if value is None or value.dtype is None or (node := value.producer()) is None:
            return False
        if not value.dtype.is_floating_point() or node.op_type in _ROUNDS:
            return True
        return node.op_type in _MOVEMENT and is_discrete(node.inputs[0])

    def operands(value: ir.Value) -> list[ir.Value]:
        node = value.producer() if is_discrete(value) else None
        return [x for x in node.inputs if x and x.producer()] if node else []

    reached = reachable(filter(is_discrete, network.model.graph.outputs), operands)
    return sorted(name_of(value) for value in reached if not is_discrete(value))


def is_read(network: Network, name: str) -> bool:
    return is_used(_input(network, name))


def embedding_lookups(network: Network, name: str) -> list[tuple[ir.Node, int]]:
    """The Gather nodes that this input indexes a weight with, each with its number of rows."""
    return _lookups(_input(network, name))


def _lookups(ids: ir.Value) -> list[tuple[ir.Node, int]]:
    return [
        (node, static_shape(table)[node.attributes.get_int("axis", 0)])
        for node, index in _consumers(ids)
        if node.op_type == "Gather" and index == 1
        if (table := node.inputs[0]) is not None and _is_weight(table)
    ]


def embedding_rows(network: Network, name: str) -> int | None:
    """The number of rows in the smallest embedding that this input indexes, if any."""
    return min((rows for _, rows in embedding_lookups(network, name)), default=None)


def looks_up_own_choice(network: Network) -> bool:
    """Whether the result of an argmax indexes an embedding, as in a loop that decodes greedily."""
    chosen = (n.outputs[-1] for n in network.model.graph if n.op_type in ("ArgMax", "TopK"))
    return any(_lookups(value) for value in chosen)


def compared_ids(network: Network, name: str) -> list[int]:
    """The ids that the model compares this input with, as in `tokens == 0` or `tokens > 0`."""
    constants = (
        constant_of(node.inputs[1 - index])
        for node, index in _consumers(_input(network, name))
        if node.op_type in ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")
    )
    return [int(c.item()) for c in constants if c is not None and c.size == 1 and abs(c) < 2**31]


def embeddings_are_summed(network: Network, first: str, second: str) -> bool:
    """Whether the model adds the embeddings of the two inputs together."""
    return not _sums(network, first).isdisjoint(_sums(network, second))


def _input(network: Network, name: str) -> ir.Value:
    return next(value for value in network.model.graph.inputs if value.name == name)


def _consumers(start: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yields each node and operand index that gets this value, even after data movement."""
    pending = [start]
    seen = set(pending)
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            is_choice = node.op_type == "Concat" or (node.op_type == "Where" and index > 0)
            if is_choice or (node.op_type in _MOVEMENT and index == 0):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)


def _is_weight(value: ir.Value) -> bool:
    """Whether the value is constant. A large or quantized weight may not have been folded."""
    ancestors = reachable([value], lambda x: filter(None, n.inputs) if (n := x.producer()) else ())
    return all(x.const_value is not None for x in ancestors if x.producer() is None)


def _sums(network: Network, name: str) -> set[ir.Node]:
    """The additions that this input's embeddings reach through scaling, QDQ and data movement."""
    through = _MOVEMENT | _SUMS | {"Mul", "QuantizeLinear", "DequantizeLinear"}
    lookups = (node for node, _ in embedding_lookups(network, name))
    reached = reachable(lookups, lambda x: (n for n in x.successors() if n.op_type in through))
    return {node for node in reached if node.op_type in _SUMS}

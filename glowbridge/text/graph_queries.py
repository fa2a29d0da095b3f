"""What the graph shows of the inputs of a text model."""

from collections.abc import Iterator

import onnx_ir as ir

from glowbridge.graph.network import Network, constant_of, static_shape
from glowbridge.graph.traits import RESHAPES

# These move the values of their first input about, and leave them as they are.
_PASS_THROUGH = RESHAPES | {
    "Cast",
    "Clip",
    "Expand",
    "Gather",
    "Pad",
    "Slice",
    "Split",
    "Transpose",
}
_ROUNDS = frozenset({"Ceil", "Floor", "Hardmax", "Round", "Sign"})
_SUMS = frozenset({"Add", "Sum"})


def quantizes_activations(network: Network) -> bool:
    quantizing = ("QuantizeLinear", "QLinearConv", "QLinearMatMul")
    return any(node.op_type in quantizing for node in network.model.graph)


def dynamic_quantization_parameters(network: Network) -> set[str]:
    """The scales and zero points that dynamic quantization works out from the data."""
    return {
        str(value.name)
        for node in network.model.graph
        if node.op_type == "QuantizeLinear"
        for value in node.inputs[1:]
        if value is not None and value.producer() is not None
    }


def label_scores(network: Network) -> list[str]:
    """The last floats before each output that an argmax, a threshold or rounding has coarsened."""

    def is_discrete(value: ir.Value) -> bool:
        node = value.producer()
        if node is None or value.dtype is None:
            return False
        if not value.dtype.is_floating_point() or node.op_type in _ROUNDS:
            return True
        return (
            node.op_type in _PASS_THROUGH
            and node.inputs[0] is not None
            and is_discrete(node.inputs[0])
        )

    pending = [value for value in network.model.graph.outputs if is_discrete(value)]
    seen, found = set(pending), []
    while pending:
        node = pending.pop().producer()
        for value in node.inputs if node else ():
            if value is None or value in seen or value.producer() is None:
                continue
            seen.add(value)
            if is_discrete(value):
                pending.append(value)
            else:
                found.append(str(value.name))
    return found


def is_read(network: Network, name: str) -> bool:
    value = _input(network, name)
    return bool(value.uses()) or value.is_graph_output()


def embedding_lookups(network: Network, name: str) -> list[tuple[ir.Node, int]]:
    """The embeddings that this input's values index, each with its number of rows."""
    return [
        (node, static_shape(table)[node.attributes.get_int("axis", 0)])
        for node, index in _consumers(network, name)
        if node.op_type == "Gather" and index == 1
        if (table := node.inputs[0]) is not None and _is_weight(table)
    ]


def embedding_rows(network: Network, name: str) -> int | None:
    """The size of the smallest table that this input's values index; None if they index none."""
    return min((rows for _, rows in embedding_lookups(network, name)), default=None)


def compared_ids(network: Network, name: str) -> list[int]:
    """The ids that the model tests this input for, as in `tokens == 0` or `tokens > 0`."""
    constants = (
        constant_of(node.inputs[1 - index])
        for node, index in _consumers(network, name)
        if node.op_type in ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")
    )
    return [int(c.item()) for c in constants if c is not None and c.size == 1 and abs(c) < 2**31]


def embeddings_are_summed(network: Network, first: str, second: str) -> bool:
    """Whether the model adds what it looks up for one input to what it looks up for the other."""
    return not _sums(network, first).isdisjoint(_sums(network, second))


def _input(network: Network, name: str) -> ir.Value:
    return next(value for value in network.model.graph.inputs if value.name == name)


def _consumers(network: Network, name: str) -> Iterator[tuple[ir.Node, int]]:
    """Each node and operand that gets this input's values, in any arrangement."""
    pending = [_input(network, name)]
    seen = set(pending)
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            is_choice = node.op_type == "Concat" or (node.op_type == "Where" and index > 0)
            if is_choice or (node.op_type in _PASS_THROUGH and index == 0):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)


def _is_weight(value: ir.Value) -> bool:
    """A large or quantized weight may keep the layers that prepare it."""
    pending, seen = [value], {value}
    while pending:
        source = pending.pop()
        if (node := source.producer()) is None:
            if source.const_value is None:
                return False
            continue
        fresh = [operand for operand in node.inputs if operand is not None and operand not in seen]
        pending += fresh
        seen.update(fresh)
    return True


def _sums(network: Network, name: str) -> set[ir.Node]:
    """The additions that this input's embeddings reach through scaling, rounding and moving."""
    through = _PASS_THROUGH | _SUMS | {"Mul", "QuantizeLinear", "DequantizeLinear"}
    pending = [node for node, _ in embedding_lookups(network, name)]
    reached: set[ir.Node] = set()
    while pending:
        fresh = {node for node in pending.pop().successors() if node.op_type in through} - reached
        pending += fresh
        reached |= fresh
    return {node for node in reached if node.op_type in _SUMS}

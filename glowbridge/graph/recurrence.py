"""Decodes the inputs and attributes of an LSTM, GRU or RNN node into a `Recurrence`.

Unrolling, the state passes and the built-in back end's fused cell all read recurrent layers through
it, so they agree on the defaults.
"""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.network import describe_layer, shape_of
from glowbridge.graph.values import operand

# The weights hold the gates in ONNX's order. For LSTM that is input, output, forget and cell; for
# GRU it is update, reset and hidden.
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_DEFAULT_ACTIVATIONS = {
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "GRU": ("Sigmoid", "Tanh"),
    "RNN": ("Tanh",),
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# The default alpha and beta of each activation, as far as it takes them.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "Affine": (1.0, 0.0),
    "ScaledTanh": (1.0, 1.0),
}

RECURRENT_OPERATORS = frozenset(_GATES)
DYNAMIC_LSTM = "DynamicQuantizeLSTM"  # Normalize turns this ONNX Runtime operator into an LSTM.


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: dict[str, float]  # It has "alpha" and "beta" if the activation takes them.


@dataclass(frozen=True)
class Direction:
    reverse: bool
    activations: tuple[Activation, ...]  # These are ONNX's f, g and h.

    @property
    def is_bounded(self) -> bool:
        """Whether its new values come from a tanh, and so lie within -1..1."""
        return self.activations[-1].name == "Tanh"


@dataclass(frozen=True)
class Recurrence:
    """A recurrent layer's inputs, which are None where absent, and its attributes."""

    kind: str
    x: ir.Value
    input_weights: ir.Value
    state_weights: ir.Value
    bias: ir.Value | None
    lengths: ir.Value | None
    initial_h: ir.Value | None
    initial_c: ir.Value | None
    peepholes: ir.Value | None
    directions: tuple[Direction, ...]
    batch_first: bool
    clip: float | None
    input_forget: bool
    linear_before_reset: bool

    @property
    def gates(self) -> int:
        return _GATES[self.kind]

    @property
    def has_reverse(self) -> bool:
        return any(direction.reverse for direction in self.directions)

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        x, weights, state_weights, bias, lengths, h, c, peepholes = (*node.inputs, *[None] * 8)[:8]
        if x is None or weights is None or state_weights is None:
            raise _malformed(node, "it lacks its input or its weights")
        attributes = node.attributes
        return cls(
            node.op_type,
            *(x, weights, state_weights),
            *(bias, lengths, h, c, peepholes),
            _directions(node),
            batch_first=bool(attributes.get_int("layout", 0)),
            clip=attributes.get_float("clip"),
            input_forget=bool(attributes.get_int("input_forget", 0)),
            linear_before_reset=bool(attributes.get_int("linear_before_reset", 0)),
        )


def _directions(node: ir.Node) -> tuple[Direction, ...]:
    direction = node.attributes.get_string("direction", "forward")
    if direction not in _DIRECTIONS:
        raise _malformed(node, f"its direction {direction!r} is none of {', '.join(_DIRECTIONS)}")
    reverses = _DIRECTIONS[direction]
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    names = node.attributes.get_strings("activations") or defaults * len(reverses)
    count = len(defaults)
    if len(names) < count * len(reverses):
        raise _malformed(node, f"it lists {len(names)} activations, not {count * len(reverses)}")

    # Each activation that takes a parameter consumes the next one in the list.
    given = {
        key: iter(node.attributes.get_floats(f"activation_{key}", ())) for key in ("alpha", "beta")
    }
    spellings = {name.lower(): name for name in _PARAMETERS}
    activations = []
    for written in names:
        name = spellings.get(written.lower())
        if name is None:
            raise _malformed(node, f"its activation {written!r} is not one that ONNX defines")
        pairs = zip(given, _PARAMETERS[name], strict=False)
        activations.append(Activation(name, {key: next(given[key], own) for key, own in pairs}))
    return tuple(
        Direction(reverse, tuple(activations[index * count : (index + 1) * count]))
        for index, reverse in enumerate(reverses)
    )


def _malformed(node: ir.Node, cause: str) -> BlockedError:
    return BlockedError([Blocker(describe_layer(node), cause, "Export the model again")])


def state_parts(node: ir.Node) -> dict[str, tuple[int, int]]:
    """Maps "h", and an LSTM's "c", to the indices of its initial input and its final output."""
    return {"h": (5, 1), "c": (6, 2)} if node.op_type == "LSTM" else {"h": (5, 1)}


def initial_state(node: ir.Node) -> list[ir.Value | None]:
    """Returns the initial h, and an LSTM's initial c. An absent one is None."""
    return [operand(node, index) for index, _ in state_parts(node).values()]


def sequence_length(node: ir.Node) -> int:
    """Returns the number of time steps in the layer's input."""
    layer = Recurrence.of(node)
    return shape_of(layer.x)[int(layer.batch_first)]

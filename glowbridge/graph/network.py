"""A normalized model: what normalize hands to a back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from glowbridge.core.arrays import Array

# Keys in a node's metadata.
NO_NEGATIVE_INDICES = "glowbridge.no_negative_indices"
SHAPE_AS_DECLARED = "glowbridge.shape_as_declared"  # the file's shape, not the specification's
PART_OF = "glowbridge.part_of"  # "OPERATOR NAME" of the layer whose definition the node is from

TO_CHANNELS_LAST = (0, 2, 3, 1)
TO_CHANNELS_FIRST = (0, 3, 1, 2)


@dataclass(frozen=True)
class Cache:
    """Each step fills one more entry along the first axis of a state."""

    length: str  # the state input that counts the entries
    capacity: int


@dataclass(frozen=True)
class State:
    """An output that `step` carries to an input."""

    input: str
    output: str
    reset: Array
    lifted_from: str | None = None  # the recurrent layer, when the model didn't expose it
    cache: Cache | None = None


@dataclass(frozen=True)
class Network:
    """A sorted graph of standard operators in which every shape is a number.

    Constants are initializers. Nodes are named after the layers they came from, and inputs and
    outputs keep the user's names.
    """

    model: ir.Model
    states: tuple[State, ...] = ()
    # Whether N short steps equal one long run, and if so along which axis of each tensor.
    streamable: bool = False
    stream_axes: Mapping[str, int] = field(default_factory=dict)
    # Whether the graph shows that too for a step that is shorter than the compiled one.
    allows_short_steps: bool = False
    # The recurrent layers whose state could be lifted but isn't, with their sequence lengths.
    unlifted_layers: Mapping[str, int] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    channels_last: frozenset[str] = frozenset()  # the inputs and outputs that `--layout` transposed
    # If the model as given broke ONNX's rules: gives a copy of it with the same repairs.
    repair: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
    kept_float: frozenset[str] = frozenset()  # the layers that `--keep-float` names


def lowest_index(gather: ir.Node, rows: int) -> int:
    """ONNX counts negative indices from the end, where PyTorch's embeddings refuse them."""
    return 0 if NO_NEGATIVE_INDICES in gather.metadata_props else -rows


def describe_layer(node: ir.Node) -> str:
    """How messages refer to a node."""
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"layer {node.name!r} ({operator})"


def static_shape(value: ir.Value) -> tuple[int, ...]:
    """The shape of a value in a normalized graph."""
    assert value.shape is not None, f"{value.name} has no shape"
    return value.shape.numpy()


def constant_of(value: ir.Value | None) -> Array | None:
    """The contents of a value, if they are known before the model runs."""
    return None if value is None or value.const_value is None else value.const_value.numpy()

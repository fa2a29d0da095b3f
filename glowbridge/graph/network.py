"""Defines `Network`, the normalized model that normalize hands to quantization and the back ends.

The records of its state, the keys of its nodes' metadata, and the basic accessors are here too.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

import onnx
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.entry_points import EntryPoints
from glowbridge.graph.lengths import Extent, Length, OpenSizeError, extent_of
from glowbridge.graph.noise import Noise
from glowbridge.graph.streams import Stream

# These are keys in a node's `metadata_props`. The first marks a lookup for which a negative index
# is an error, as it is in PyTorch.
NO_NEGATIVE_INDICES = "glowbridge.no_negative_indices"
# The output has the shape that the file declares, which differs from the specification's.
SHAPE_AS_DECLARED = "glowbridge.shape_as_declared"
# The node is from the expansion of a function. The value is that layer's "OPERATOR NAME".
PART_OF = "glowbridge.part_of"
# This key in a value's `meta` holds the elements of an integer tensor that follows from the
# lengths alone, such as a Reshape's target: a tuple of ints and `Extent`s in row-major order.
SIZES = "sizes"

TO_CHANNELS_LAST = (0, 2, 3, 1)
TO_CHANNELS_FIRST = (0, 3, 1, 2)


@dataclass(frozen=True)
class Cache:
    """Marks a state as a key-value cache: each step fills more entries along its first axis."""

    length: str  # This state input counts the entries.
    capacity: int
    count: int = 1  # The entries that a step stores, which may be a run-time length.


@dataclass(frozen=True)
class State:
    """A pair of tensors for which `step` copies the output to the input of the next step."""

    input: str
    output: str
    reset: Array
    # The recurrent layer that it was lifted from, if the model didn't expose it.
    lifted_from: str | None = None
    cache: Cache | None = None


@dataclass(frozen=True)
class Network:
    """A topologically sorted graph of standard ONNX operators, in which every shape is known.

    A dimension is a number, or an expression in run-time lengths. Constants are initializers.
    Nodes are named after the layers that they came from, and inputs and outputs keep the
    user's names.
    """

    model: ir.Model
    states: tuple[State, ...] = ()
    # Whether N short steps equal one long run and, if so, the time axis of each input and output.
    streamable: bool = False
    stream_axes: Mapping[str, int] = field(default_factory=dict)
    # Whether the graph proves that also for a step that is shorter than the compiled one.
    allows_short_steps: bool = False
    # The recurrent layers whose state could be lifted but isn't, with their sequence lengths.
    unlifted_layers: Mapping[str, int] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    channels_last: frozenset[str] = frozenset()  # the inputs and outputs that `--layout` transposed
    # If the user's model broke ONNX's rules, this returns a copy of it with the same repairs.
    repair: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
    kept_float: frozenset[str] = frozenset()  # the layers that `--keep-float` names
    lengths: tuple[Length, ...] = ()  # the run-time lengths that the caller sets
    noise: Noise | None = None  # the inputs that its random layers added
    entry_points: EntryPoints = field(default_factory=dict)  # those beside the plain one
    # With `--stream`, this is a step network, which was made from the network `whole_signal`.
    stream: Stream | None = None
    whole_signal: "Network | None" = None

    @property
    def handed_on(self) -> set[str]:
        """The outputs that are no results, and only hold an entry point's work for a later one."""
        marked = {name for names in self.entry_points.values() for name in names}
        read = {str(value.name) for value in self.model.graph.outputs if value.uses()}
        return marked & read - {state.output for state in self.states}


def lowest_index(gather: ir.Node, rows: int) -> int:
    """Returns a lookup's lowest valid index. ONNX allows negative ones, and PyTorch doesn't."""
    return 0 if NO_NEGATIVE_INDICES in gather.metadata_props else -rows


def describe_layer(node: ir.Node) -> str:
    """Returns the words by which messages refer to a node."""
    is_whole = not node.domain or "." in node.op_type  # A custom operator's type has its domain.
    operator = node.op_type if is_whole else f"{node.domain}.{node.op_type}"
    return f"layer {node.name!r} ({operator})"


def static_shape(value: ir.Value) -> tuple[int, ...]:
    """Returns the shape of a value that is known to have no run-time length."""
    assert value.shape is not None, f"{value.name} has no shape"
    if is_open(value):
        raise OpenSizeError(shape_of(value))
    return value.shape.numpy()


def is_open(value: ir.Value) -> bool:
    """Returns whether the size of one of the value's axes is known only at run time."""
    return value.shape is not None and not value.shape.is_static()


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """Returns the shape of a value in a normalized graph, with an `Extent` for each open axis."""
    assert value.shape is not None, f"{value.name} has no shape"
    return tuple(dim if isinstance(dim, int) else extent_of(dim._expr) for dim in value.shape)


def to_ir_shape(shape: Iterable[int]) -> ir.Shape:
    """The inverse of `shape_of`."""
    return ir.Shape([_open_dim(n.expression) if isinstance(n, Extent) else n for n in shape])


_open_dim = cache(ir.SymbolicDim)  # Making one prints its expression, which is slow.


def constant_of(value: ir.Value | None) -> Array | None:
    """Returns the contents of a constant, or None for an absent or computed value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def sizes_of(value: ir.Value) -> tuple[int, ...] | None:
    """Returns the elements of an integer tensor, if constants and lengths alone decide them."""
    array = constant_of(value)
    return value.meta.get(SIZES) if array is None else tuple(array.ravel().tolist())

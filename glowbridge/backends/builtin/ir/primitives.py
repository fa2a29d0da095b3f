"""The primitives: the IR's instructions, to which every ONNX operator is lowered.

A primitive says what to compute; the scheduler chooses the kernel later. Images are channels-last
here: (batch, *spatial, channels).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.expressions import RESULT, Expr, Operation, loads, replace_views
from glowbridge.backends.builtin.ir.tree_tables import TreeTables
from glowbridge.backends.builtin.ir.views import View
from glowbridge.bundle.compiled import Status
from glowbridge.bundle.plan import Tradeoff
from glowbridge.graph.custom_ops import CustomCall
from glowbridge.graph.integer_layers import FixedPointMultiplier, ZeroPointAndClamp
from glowbridge.graph.windows import Window

_WRITTEN = {"written": True}


@dataclass(eq=False)
class Primitive:
    """The base class. A field with `_WRITTEN` metadata is a result, and the rest are operands."""

    layers: tuple[str, ...] = field(default=(), kw_only=True)  # the model's names for its layers
    flush_denormals: bool = field(default=False, kw_only=True)  # whether denormals may count as 0

    def _members(self, written: bool) -> list[object]:
        return [getattr(self, f.name) for f in fields(self) if ("written" in f.metadata) == written]

    def writes(self) -> list[View]:
        return [member for member in self._members(written=True) if isinstance(member, View)]

    def reads(self) -> list[View]:
        members = self._members(written=False)
        loaded = [node.view for x in members if isinstance(x, Expr) for node in loads(x)]
        return [member for member in members if isinstance(member, View)] + loaded

    def sizes(self) -> list[int]:
        """Return the numbers in it that may depend on run-time lengths."""
        members = self._members(written=False)
        nodes = (node for x in members if isinstance(x, Expr) for node in e.walk(x))
        members += [node.value for node in nodes if isinstance(node, e.Literal)]
        members += [n for view in self.reads() + self.writes() for n in (*view.shape, view.offset)]
        return [member for member in members if isinstance(member, int)]

    def replace_views(self, change: Callable[[View], View]) -> None:
        for name, member in list(vars(self).items()):
            if isinstance(member, View):
                setattr(self, name, change(member))
            elif isinstance(member, Expr):
                setattr(self, name, replace_views(member, change))


@dataclass(eq=False)
class Producer(Primitive):
    """A primitive that stores `expr` to each element of `out`, and so can take a fused epilogue.

    The views in `expr` have the shape of `out`. Except in a Map, the Argument in `expr` stands for
    the primitive's own result.
    """

    out: View = field(metadata=_WRITTEN)
    expr: Expr = field(default=RESULT, kw_only=True)

    def elementwise_reads(self) -> list[View]:
        """Return the operands whose element `i` is dead once element `i` of `out` is written."""
        return [node.view for node in loads(self.expr) if node.offset is None]


@dataclass(eq=False)
class Map(Producer):
    """Evaluates `expr` alone. This covers element-wise maths, layout changes and gathers."""


@dataclass(eq=False)
class Reduce(Producer):
    """Reduces `term` with `combine`. Its shape is that of `out`, followed by `reduced`."""

    term: Expr
    reduced: tuple[int, ...]
    combine: Operation
    identity: float


@dataclass(eq=False)
class FindRange(Primitive):
    """Stores the minimum and then the maximum of the contiguous floats `x`."""

    out: View = field(metadata=_WRITTEN)
    x: View


@dataclass(eq=False)
class Scan(Producer):
    """An inclusive prefix scan along the last axis of `x`, such as a cumulative sum."""

    x: View
    combine: Operation


@dataclass(eq=False)
class Sort(Primitive):
    """An argsort along the last axis of `x`. The contiguous `out` gets `count` int64s a row."""

    out: View = field(metadata=_WRITTEN)
    x: View
    count: int
    descending: bool


@dataclass(eq=False)
class Scatter(Primitive):
    """Fills `out` with `initial`, then stores each `update`, or combines it with what is there.

    An update goes `offset` elements past its element of `target`, which is a view of `out`'s
    buffer. There is no `initial` in a Loop whose iterations together fill `out`, or where `out` is
    a cache that keeps its other entries.
    """

    out: View = field(metadata=_WRITTEN)
    initial: Expr | None
    target: View = field(metadata=_WRITTEN)
    offset: Expr | None
    update: Expr
    combine: Operation | None = None


@dataclass(eq=False)
class Lookup(Producer):
    """Gathers rows of a narrow `table` of (rows, width), at valid int32 `indices`.

    `out` has the shape (*indices, width). A product that is tied to the table reads its buffer too.
    """

    table: View
    indices: View


@dataclass(eq=False)
class MatMul(Producer):
    """Multiplies `a` of (*batch, rows, depth) by `b` of (*batch, depth, columns)."""

    a: View
    b: View


@dataclass(eq=False)
class Attention(Producer):
    """Computes `softmax(score(queries @ keys)) @ values`, where `score` is an epilogue."""

    queries: View
    keys: View
    score: Expr
    values: View


@dataclass(eq=False)
class Convolution(Producer):
    """A float convolution. `weights` is (*taps, channels of a group, filters of all groups)."""

    x: View
    weights: View
    windows: tuple[Window, ...]
    groups: int


@dataclass(eq=False)
class Channelwise(Producer):
    """A depthwise convolution or a pool over at most two axes. `x` has contiguous channels."""

    x: View
    windows: tuple[Window, ...]
    kind: Literal["Depthwise", "SumPool", "MaxPool"]
    weights: View | None = None  # Only Depthwise has them: (*taps, channels).


@dataclass(eq=False)
class InvertedResidual(Producer):
    """A Convolution of one image, a depthwise one and a pointwise one, each with its epilogue.

    The weights have the shapes that those primitives take.
    """

    x: View
    expansion_weights: View
    expansion_windows: tuple[Window, ...]
    expanded_shape: tuple[int, ...]
    expansion_activation: Expr
    depthwise_weights: View
    windows: tuple[Window, ...]
    depthwise_activation: Expr
    projection_weights: View


@dataclass(eq=False)
class IntegerConvolution(Producer):
    """A Convolution of 8-bit or int16 `x` and int8 `weights`, with int32 sums that start at `bias`.

    Padding has the value of the scalar `fill`. The weights of a depthwise one may be int16.
    """

    x: View
    weights: View
    bias: View
    fill: View
    windows: tuple[Window, ...]
    groups: int
    input_bits: int = 8  # It stays 8 when a pass widens `x` for the target's dot product.

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.x.shape[-1] == self.out.shape[-1] and self.x.rank <= 4

    @property
    def margins(self) -> list[tuple[int, int]]:
        lengths = zip(self.windows, self.x.shape[1:], self.out.shape[1:], strict=False)
        return [window.margins(inputs, outputs) for window, inputs, outputs in lengths]


@dataclass(eq=False)
class QuantizeBlocks(Primitive):
    """Quantizes `x` of (rows, depth) to -127..127, in blocks along the depth.

    Each block gets a scale and the sum of its levels: (rows, blocks). All views are contiguous.
    """

    levels: View = field(metadata=_WRITTEN)
    scales: View = field(metadata=_WRITTEN)
    sums: View = field(metadata=_WRITTEN)
    x: View


@dataclass(eq=False)
class BlockMatMul(Producer):
    """Multiplies the results of a QuantizeBlocks by quantized `weights` of (depth, columns)."""

    levels: View
    scales: View
    sums: View
    weights: View

    @property
    def block(self) -> int:
        return self.levels.shape[1] // self.scales.shape[1]


@dataclass(eq=False)
class GatherColumns(Producer):
    """Reads columns of the `weights` of a BlockMatMul with this `block`, as the rows of `out`."""

    weights: View
    columns: View  # valid int32 indices
    block: int


@dataclass(eq=False)
class Requantize(Primitive):
    """Scales int32 or int64 sums. The pass `legalize` replaces it with a Map for the target.

    `out` has 8 or 16 bits, or is int32 if no result can reach 2**28.
    """

    out: View = field(metadata=_WRITTEN)
    sums: View
    factor: FixedPointMultiplier
    zero_and_clamp: ZeroPointAndClamp


@dataclass(eq=False)
class RequantizedConvolution(Primitive):
    """An IntegerConvolution with constant weights and bias, fused with its Requantize.

    `out` is contiguous, and saturates at the limits of its type. `factor` has one number for each
    filter.
    """

    out: View = field(metadata=_WRITTEN)
    x: View
    weights: View
    bias: View
    fill: View
    windows: tuple[Window, ...]
    groups: int
    is_depthwise: bool
    factor: FixedPointMultiplier
    zero: int


@dataclass(eq=False)
class Fourier(Producer):
    """The unscaled DFT of `x` times `window`, padded with zeros to `length`, or its inverse.

    `x` and `out` are (*batch, parts, positions), with one part for real numbers and two for complex
    ones. `length` has no prime factor but 2, 3 and 5. If `is_real`, it is even, the spectrum has
    only its first `length // 2 + 1` bins, and the inverse gives half of the sum.

    If `samples` is given, it is computed in place of `x`, which is then one of the views it loads.
    """

    x: View
    window: View | None
    length: int
    inverse: bool
    is_real: bool
    samples: Expr | None = None


@dataclass(eq=False)
class Spectrogram(Producer):
    """A real, forward Fourier that keeps one number of each bin: (*batch, bins).

    The two Arguments of `level` are a bin's parts. The levels are then multiplied by any `filters`,
    which are a banded matrix of (bins, columns).
    """

    x: View
    window: View | None
    length: int
    level: Expr
    filters: View | None = None
    part: int | None = None  # It is set if the level is just the real part (0), or the other (1).
    samples: Expr | None = None


@dataclass(eq=False)
class OverlapAdd(Primitive):
    """Sums the real, inverse Fouriers of `x` times `scales` into a signal of (batch, samples).

    `x` is (batch, frames, parts, bins). Each frame is multiplied by `window`, and placed as
    `placement` says, without its padding.
    """

    out: View = field(metadata=_WRITTEN)
    x: View
    scales: View
    length: int
    window: View
    placement: Window


@dataclass(eq=False)
class Standardize(Producer):
    """Layer normalization along the last axis of a row-major `x`, before scale and bias."""

    x: View
    epsilon: float

    def elementwise_reads(self) -> list[View]:
        return [self.x, *super().elementwise_reads()]


@dataclass(eq=False)
class Softmax(Primitive):
    """A softmax along the last axis. Both views are row-major."""

    out: View = field(metadata=_WRITTEN)
    x: View


@dataclass(eq=False, kw_only=True)
class Recurrent(Primitive):
    """One direction of a recurrent layer. Gates are in ONNX's order; states are contiguous."""

    kind: str
    y: View | None = field(metadata=_WRITTEN)  # (time, batch, hidden); the last is contiguous
    h: View = field(metadata=_WRITTEN)  # (batch, hidden)
    c: View | None = field(metadata=_WRITTEN)
    x: View  # (time, batch, inputs), or with an `embedding`, (time, batch, 1) int32 row numbers
    embedding: View | None = None  # constant (rows, inputs)
    tradeoff: Tradeoff | None = None  # what the table of that embedding costs and saves
    input_weights: View  # (inputs, gates, hidden)
    state_weights: View  # (hidden, gates, hidden)
    bias: View  # (gates, hidden)
    candidate_bias: View | None  # (hidden), which a GRU keeps apart from `bias`
    peepholes: View | None  # (3, hidden)
    initial_h: View | None
    initial_c: View | None
    active: View | None  # contiguous bools (time * batch); false past a sequence's end
    activations: tuple[Expr, ...]  # Each reads only an Argument.
    input_forget: bool
    linear_before_reset: bool


@dataclass(eq=False)
class FindTrue(Primitive):
    """Lists the row-major positions at which `mask` is true, as int32s at the start of `out`.

    The int32 `count` gets their number, or one more than `out` holds if they don't fit.
    """

    out: View = field(metadata=_WRITTEN)
    count: View = field(metadata=_WRITTEN)
    mask: View


@dataclass(eq=False)
class NonMaxSuppression(Primitive):
    """Lists the (image, class, box) of each box that is kept. `count` is as for FindTrue."""

    out: View = field(metadata=_WRITTEN)
    count: View = field(metadata=_WRITTEN)
    boxes: View  # row-major (images, boxes, 4), with the lower corner first
    scores: View  # (images, classes, boxes)
    most: View  # how many boxes of a class may be kept
    max_overlap: View
    min_score: View | None


@dataclass(eq=False)
class RoiAlign(Producer):
    """Pools samples of `x`, which has contiguous channels, into (regions, y, x, channels)."""

    x: View
    regions: View  # contiguous rows of (x, y, width, height), in pixels
    images: View  # contiguous, valid int32 indices into the batch
    samples: int  # along each axis of a bin, or 0 for about one in each pixel
    is_max: bool


@dataclass(eq=False)
class Trees(Primitive):
    """Walks a tree ensemble for each row of `x`. All three tensors are row-major."""

    scores: View = field(metadata=_WRITTEN)
    label: View | None = field(metadata=_WRITTEN)  # a classifier's int64 for each row
    x: View
    tables: TreeTables
    aggregate: str
    transform: str
    one_score: str | None  # the meaning of the score, if two classes have only one


@dataclass(eq=False)
class CallFunction(Primitive):
    """Calls a C function of the user's on contiguous tensors, none of which overlap an output."""

    outs: tuple[View, ...]
    inputs: tuple[View | None, ...]
    function: CustomCall

    def writes(self) -> list[View]:
        return list(self.outs)

    def reads(self) -> list[View]:
        return [x for x in self.inputs if x]

    def replace_views(self, change: Callable[[View], View]) -> None:
        self.outs = tuple(map(change, self.outs))
        self.inputs = tuple(x and change(x) for x in self.inputs)


@dataclass(eq=False)
class ReadHistory(Primitive):
    """Copies runs of a stream's past from a ring buffer to `out`, of (runs, positions, elements).

    Run `i` starts `first + i * spacing` positions after the oldest. Each run is contiguous.
    """

    out: View = field(metadata=_WRITTEN)
    ring: View  # contiguous (positions, elements)
    cursor: View  # an int32, which `history.hpp` explains
    initial: View  # what the ring holds after a reset, in its shape
    first: int
    spacing: int


@dataclass(eq=False)
class GatherHistory(Primitive):
    """Copies `positions` of a ring followed by its `block` to `out`, of (positions, elements).

    They are valid int32s that count from the oldest. The other fields are those of ReadHistory.
    """

    out: View = field(metadata=_WRITTEN)
    ring: View
    cursor: View
    initial: View
    block: View
    positions: View


@dataclass(eq=False)
class AppendHistory(Primitive):
    """Replaces a ring's oldest positions with the contiguous `block`, of (positions, elements)."""

    ring: View = field(metadata=_WRITTEN)
    cursor: View = field(metadata=_WRITTEN)
    block: View


@dataclass(eq=False)
class CheckRange(Primitive):
    """Ends the run with the error `status` unless every value lies in `low..high`."""

    values: View
    low: int
    high: int
    status: Status = Status.INDEX_OUT_OF_RANGE


@dataclass(eq=False)
class Block:
    """One body of a ControlFlow. Of what it writes, only `results` is read from outside."""

    primitives: list[Primitive]
    results: list[View]


@dataclass(eq=False)
class ControlFlow(Primitive):
    """Writes `outs` by running its blocks, which may write an element more than once."""

    LABELS: ClassVar[tuple[str, ...]]  # what the printer calls its blocks
    outs: list[View]
    blocks: tuple[Block, ...]

    def inner(self) -> Iterator[Primitive]:
        return (primitive for block in self.blocks for primitive in block.primitives)

    def writes(self) -> list[View]:
        return self.outs

    def reads(self) -> list[View]:
        return super().reads() + [view for inner in self.inner() for view in inner.reads()]

    def replace_views(self, change: Callable[[View], View]) -> None:
        super().replace_views(change)
        self.outs = list(map(change, self.outs))
        for inner in self.inner():
            inner.replace_views(change)


@dataclass(eq=False)
class Branch(ControlFlow):
    """Runs its first block if `condition` holds, and otherwise its second."""

    LABELS = ("then", "else")
    condition: View


@dataclass(eq=False)
class Loop(ControlFlow):
    """A counted loop with an early exit.

    Its three blocks set the initial state, run one iteration, and copy the new state over the old.
    The last two run `trip_count` times, or until `condition` is false. `counter` is one int64.
    """

    LABELS = ("entry", "body", "latch")
    trip_count: int
    counter: View
    condition: View


def rewrite_blocks(
    primitives: list[Primitive], rewrite: Callable[[list[Primitive]], list[Primitive]]
) -> list[Primitive]:
    """Apply `rewrite` to each nested block, and then to `primitives` themselves."""
    for control in primitives:
        for block in control.blocks if isinstance(control, ControlFlow) else ():
            block.primitives = rewrite_blocks(block.primitives, rewrite)
    return rewrite(primitives)


def flatten(primitives: list[Primitive]) -> Iterator[Primitive]:
    """Yield each primitive, followed by those that are nested in it."""
    for primitive in primitives:
        yield primitive
        if isinstance(primitive, ControlFlow):
            yield from flatten(list(primitive.inner()))

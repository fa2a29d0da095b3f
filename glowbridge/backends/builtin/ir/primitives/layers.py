"""Primitives for the float layers that have weights or windows."""

from dataclasses import dataclass, field
from typing import Literal

from glowbridge.backends.builtin.ir.expressions import Expr
from glowbridge.backends.builtin.ir.primitives.base import WRITTEN, Primitive, Producer
from glowbridge.backends.builtin.ir.views import View
from glowbridge.bundle.plan import Tradeoff
from glowbridge.graph.windows import Window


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


@dataclass(eq=False, kw_only=True)
class Recurrent(Primitive):
    """One direction of a recurrent layer. Gates are in ONNX's order; states are contiguous."""

    kind: str
    y: View | None = field(metadata=WRITTEN)  # (time, batch, hidden); the last is contiguous
    h: View = field(metadata=WRITTEN)  # (batch, hidden)
    c: View | None = field(metadata=WRITTEN)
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

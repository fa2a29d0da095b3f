"""The lowering rule for Pad. A negative amount crops."""

from collections.abc import Sequence

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, allocate, constant
from glowbridge.backends.builtin.ir.expressions import SUBTRACT, Expr, Literal, load
from glowbridge.backends.builtin.ir.views import INT32, View, is_static
from glowbridge.backends.builtin.lower.rules.gather import iota, load_at, take
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.graph.lengths import lowest, maximum


@rule("Pad", lengths=True)
def _pad(layer: Layer) -> View:
    x, amounts = layer.input(0), layer.sizes(1)
    pads = [(0, 0)] * x.rank
    axes = layer.integers(3, range(x.rank))
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        pads[axis] = before, after
    mode, given = layer.attribute("mode", "constant"), layer.optional_input(2)
    value = given.permute(()) if given and given.size else constant(np.zeros((), x.dtype))
    if mode == "constant" and x.size and not all(map(_is_always_alike, x.shape, pads)):
        return _pad_or_crop(layer, x, pads, value)

    for axis, (before, after) in enumerate(pads):
        x = x.narrow(axis, maximum(-before, 0), maximum(_kept(x.shape[axis], before, after), 0))
    margins = [(maximum(before, 0), maximum(after, 0)) for before, after in pads]
    if mode == "constant":
        # Negative amounts can take away more than all of the input.
        return layer.build.pad(x, margins, value) if x.size else value.broadcast(layer.shape)
    if mode not in ("reflect", "edge", "wrap") or not x.size:
        raise UnsupportedError(f"it can't pad a tensor of shape {x.shape} in the mode {mode!r}")
    for axis, margin in enumerate(margins):
        if not is_static(x.shape[axis], *margin):
            x = _extend(layer.build, x, axis, margin, mode)
        elif any(margin):
            places = np.arange(layer.table_length(axis) - sum(margin))
            x = take(layer.build, x, np.pad(places, margin, mode), axis)  # type: ignore[call-overload]
    return x


def _kept(length: int, before: int, after: int) -> int:
    return length - maximum(-before, 0) - maximum(-after, 0)


def _is_always_alike(length: int, pads: tuple[int, int]) -> bool:
    """Return whether each end pads at every run-time length, or crops and leaves something."""
    keeps_sign = all(lowest(amount) >= 0 or amount <= 0 for amount in pads)
    return is_static(length, *pads) or (keeps_sign and lowest(_kept(length, *pads)) >= 0)


def _pad_or_crop(layer: Layer, x: View, pads: Sequence[tuple[int, int]], value: View) -> View:
    """Pad with a constant as a gather, in which each element tests whether it is in the input."""
    positions, tests = {}, []
    for axis, (before, after) in enumerate(pads):
        if before or after or lowest(before) or lowest(after):
            index = iota(layer.shape[axis], axis, x.rank) - before
            tests.append(f.AND(f.LESS_OR_EQUAL(0, index), f.LESS(index, x.shape[axis])))
            positions[axis] = f.WHERE(tests[-1], index, 0)
    result = load_at(x, positions)
    for is_inside in tests:
        result = f.WHERE(is_inside, result, load(value))
    return layer.build.store(allocate(layer.shape, x.dtype, x.memory_order), result)


def _extend(build: Builder, x: View, axis: int, margin: tuple[int, int], mode: str) -> View:
    """Pad an axis of a run-time length with its own elements."""
    length = x.shape[axis]
    build.require_at_most(min(sum(margin), 1), length)

    def border(first: int, count: int) -> list[View]:
        index = _folded(iota(count, axis, x.rank) + first, length, mode)
        out = allocate((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype, x.memory_order)
        return [build.store(out, load_at(x, {axis: index}))] if count else []

    return build.concat([*border(-margin[0], margin[0]), x, *border(length, margin[1])], axis)


def _folded(index: Expr, length: int, mode: str) -> Expr:
    """Return the position in the input from which padding takes the element `index`."""
    if mode == "edge":
        return f.clip(index, 0, length - 1)
    if mode == "wrap":
        return f.modulo(index, Literal(INT32, length))
    period = maximum(2 * (length - 1), 1)
    phase = f.modulo(index, Literal(INT32, period))
    return f.WHERE(f.LESS(phase, length), phase, SUBTRACT(period, phase))

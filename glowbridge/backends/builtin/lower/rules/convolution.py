"""Lowering rules for Conv and ConvTranspose.

A Conv becomes a Convolution, Channelwise or MatMul primitive. A ConvTranspose is split into one
ordinary convolution for each phase of its stride (the sub-pixel decomposition).
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, allocate
from glowbridge.backends.builtin.ir.expressions import ADD, RESULT, Literal, load
from glowbridge.backends.builtin.ir.primitives import Channelwise, Convolution, MatMul
from glowbridge.backends.builtin.ir.views import FLOAT, Shape, View
from glowbridge.backends.builtin.lower.rules.fourier_basis import convolve_by_fft, transpose_by_fft
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.backends.builtin.lower.rules.windows import contiguous_channels, unfold
from glowbridge.bundle.compiled import aligned
from glowbridge.graph.windows import Window, read_windows

# An input with fewer channels than this is read in whatever layout it has.
_FEW_CHANNELS = 8
# A matrix product of so few columns leaves most lanes idle, which a Convolution avoids.
_FEW_FILTERS = 4


def _channels_last(layer: Layer, x: View) -> tuple[View, int]:
    """Return the input as a channels-last view, and the number of groups."""
    groups = layer.attribute("group", 1)
    if x.rank > 5:
        raise UnsupportedError("it has more than three spatial axes")
    layer.require_static(x.shape[1], *layer.input(1).shape, what="channels and weights")
    x = x.move_axis(1, -1)
    few = x.shape[-1] < _FEW_CHANNELS and groups == 1
    return x if few else contiguous_channels(layer.build, x), groups


@rule("Conv", lengths=True)
def _convolution(layer: Layer) -> View:
    if spectrum := convolve_by_fft(layer):
        return spectrum
    x, weights, bias = layer.input(0), layer.input(1), layer.optional_input(2)
    x, groups = _channels_last(layer, x)
    windows, _ = read_windows(layer.node, weights.shape[2:])
    out = allocate((layer.shape[0], *layer.shape[2:], layer.shape[1]), x.dtype)
    weights = weights.permute([*range(2, x.rank), 1, 0])
    _emit_convolution(layer.build, out, x, weights, bias, windows, groups)
    return out.move_axis(-1, 1)


def _emit_convolution(
    build: Builder,
    out: View,
    x: View,
    weights: View,
    bias: View | None,
    windows: Sequence[Window],
    groups: int,
) -> None:
    """Emit the primitive that suits the shapes. The views are laid out as for Convolution."""
    bias_term = load(bias.broadcast(out.shape)) if bias else None
    trimmed = []
    for axis, window in enumerate(windows):
        live = _live_taps(window, x.shape[1 + axis], out.shape[1 + axis])
        weights = weights.slice(axis, live)
        pad = window.pad - live.start * window.dilation
        trimmed.append(replace(window, taps=len(live), pad=pad))
    if not weights.size:
        build.store(out, bias_term or Literal(out.dtype, 0))
        return
    if out.dtype != FLOAT:
        sums = load(_convolve_by_reduction(build, out.shape, x, weights, trimmed, groups))
        build.store(out, sums + bias_term if bias_term else sums)
        return

    expr = RESULT + bias_term if bias_term else RESULT
    pointwise = all((w.taps, w.stride, w.pad) == (1, 1, 0) for w in trimmed)
    narrow = out.shape[-1] <= _FEW_FILTERS < math.prod(out.shape[:-1])
    # A depthwise layer with several filters for each channel gets each channel repeated.
    if groups > 1 and groups == x.shape[-1] and len(windows) <= 2:
        repeated = x.insert_axis(-1, out.shape[-1] // groups)
        x = contiguous_channels(build, build.reshape(repeated, (*x.shape[:-1], out.shape[-1])))
        build.emit(Channelwise(out, x, tuple(trimmed), "Depthwise", weights.at(-2, 0), expr=expr))
    elif groups == 1 and pointwise and not narrow and x.shape[:-1] == out.shape[:-1]:
        matrices = weights.broadcast((*out.shape[:-2], *weights.shape[-2:]))
        build.emit(MatMul(out, x, matrices, expr=expr))
    else:
        build.emit(Convolution(out, x, weights, tuple(trimmed), groups, expr=expr))


def _convolve_by_reduction(
    build: Builder, shape: Shape, x: View, weights: View, windows: Sequence[Window], groups: int
) -> View:
    """Compute a convolution with a Reduce, for the types that have no kernel."""
    *pixels, filters = shape
    *taps, channels, _ = weights.shape
    patches = unfold(build, x, dict(enumerate(windows, start=1)), (*pixels, x.shape[-1]))
    # Both become (*pixels, *taps, channels, groups, filters of a group).
    channels_last = patches.move_axis(len(pixels), -1)
    patches = build.reshape(channels_last, (*pixels, *taps, groups, channels, 1))
    weights = build.reshape(weights, (*taps, channels, groups, filters // groups))
    term = load(patches.move_axis(-2, -3)) * load(weights)
    summed = range(len(pixels), patches.rank - 2)
    return build.reshape(build.reduce(ADD, 0, term, (*pixels, *weights.shape), summed), shape)


def _live_taps(window: Window, inputs: int, outputs: int) -> range:
    """Return the window's taps, without those at either end that only ever see padding."""
    inputs, outputs = int(inputs), int(outputs)  # The longest input reaches the most taps.
    highest_start = window.positions(outputs - 1).start
    first = max(-(highest_start // window.dilation), 0)
    return range(first, min((inputs - 1 + window.pad) // window.dilation + 1, window.taps))


@dataclass(frozen=True)
class _Phase:
    """The outputs at one remainder of the stride, which are a convolution with some taps."""

    remainder: int
    taps: range
    window: Window


@rule("ConvTranspose", lengths=True)
def _transposed_convolution(layer: Layer) -> View:
    if signal := transpose_by_fft(layer):
        return signal
    build, weights, bias = layer.build, layer.input(1), layer.optional_input(2)
    x, groups = _channels_last(layer, layer.input(0))
    rank, filters = x.rank - 2, layer.shape[1]
    grouped = build.reshape(weights, (groups, x.shape[-1] // groups, *weights.shape[1:]))
    grouped = grouped.permute([*range(3, 3 + rank), 1, 0, 2])
    weights = build.reshape(grouped, (*grouped.shape[:-2], filters))

    windows, _ = read_windows(layer.node, layer.input(1).shape[2:])
    # The result is built in whole strides, and cropped afterwards.
    starts = [window.pad % window.stride for window in windows]
    ends = [start + length for start, length in zip(starts, layer.shape[2:], strict=True)]
    lengths = [aligned(end, window.stride) for end, window in zip(ends, windows, strict=True)]
    out = allocate((x.shape[0], *lengths, filters), x.dtype)

    # Along the last axis, neighbouring phases with one window are just more filters.
    *outer_phases, last_phases = map(_phases, windows)
    wide = build.reshape(
        out, (*out.shape[:-2], lengths[-1] // len(last_phases), len(last_phases) * filters)
    )
    for _, group in itertools.groupby(last_phases, lambda p: p.window if groups == 1 else p):
        batch = list(group)
        columns = range(batch[0].remainder * filters, (batch[-1].remainder + 1) * filters)
        batch_weights = build.concat([weights.slice(rank - 1, p.taps) for p in batch], axis=-1)
        batch_bias = bias and build.concat([bias] * len(batch), axis=0)
        for outer in itertools.product(*outer_phases):
            part, taps = wide.slice(-1, columns), batch_weights
            for axis, phase in enumerate(outer):
                stride = windows[axis].stride
                part = part.narrow(1 + axis, phase.remainder, lengths[axis] // stride, stride)
                taps = taps.slice(axis, phase.taps)
            phase_windows = [p.window for p in (*outer, batch[0])]
            _emit_convolution(build, part, x, taps, batch_bias, phase_windows, groups)

    for axis, (start, end) in enumerate(zip(starts, ends, strict=True), start=1):
        out = out.narrow(axis, start, end - start)
    return out.move_axis(-1, 1)


def _phases(window: Window) -> list[_Phase]:
    """Split a transposed convolution's axis into one plain convolution for each phase."""
    common = math.gcd(window.stride, window.dilation)
    phase_of_tap = [t * window.dilation % window.stride for t in range(window.taps)]
    phases = []
    for remainder in range(window.stride):
        landing = [t for t, phase in enumerate(phase_of_tap) if phase == remainder]
        last = max(landing, default=0)
        taps = range(last, min(landing, default=1) - 1, -(window.stride // common))
        pad = last * window.dilation // window.stride - window.pad // window.stride
        phases.append(_Phase(remainder, taps, Window(len(taps), 1, window.dilation // common, pad)))
    return phases

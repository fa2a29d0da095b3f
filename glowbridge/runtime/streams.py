"""Cuts a signal into a stream's blocks and joins the results, and words the errors about blocks."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Protocol

import numpy as np

from glowbridge.bundle.manifest import Manifest, StreamInterface
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import InputError

ONLY_STEPS = "a stream has no `run`, since each block depends on those before it; call `step`"
FLUSHED = "`flush` has ended the signal; call `reset` before the next one's first step"


class Stepper(Protocol):
    """The part of a `Bundle` that runs a stream."""

    manifest: Manifest

    def step(self, mapping: Arrays, /) -> dict[str, Array]: ...
    def flush(self) -> dict[str, Array]: ...
    def reset(self) -> None: ...


def stream_of(manifest: Manifest) -> StreamInterface:
    assert manifest.stream is not None
    return manifest.stream


def length_of(manifest: Manifest, arrays: Arrays) -> int:
    """The number of positions in the first streamed input. Its shape may not have been checked."""
    name, record = next(iter(stream_of(manifest).inputs.items()))
    shape = arrays[name].shape
    return int(shape[record.axis]) if record.axis < len(shape) else manifest.largest_block


def shapes_at(manifest: Manifest, length: int) -> dict[str, tuple[int, ...]]:
    """The shape of each streamed input, when the first has `length` positions."""
    axes = stream_of(manifest).axes
    return {
        tensor.name: tuple(
            size * length // manifest.largest_block if axis == axes[tensor.name] else size
            for axis, size in enumerate(tensor.shape)
        )
        for tensor in manifest.inputs
        if tensor.name in axes
    }


def checked_length(manifest: Manifest, arrays: Arrays, *, is_signal: bool = False) -> int:
    """The length of a block, or of a whole signal. Raise if the stream can't take it."""
    stream, length = stream_of(manifest), length_of(manifest, arrays)
    multiple, most = stream.multiple, manifest.largest_block
    if length > 0 and length % multiple == 0 and (is_signal or length <= most):
        return length
    name, record = next(iter(stream.inputs.items()))
    rule = _allowed_lengths(manifest, is_signal=is_signal)
    raise InputError(f"input {name!r} has {length} positions along axis {record.axis}, but {rule}")


def check_stream_shapes(manifest: Manifest, arrays: Arrays, *, is_signal: bool) -> None:
    """Raise if the first streamed input has a wrong rank, or a wrong size on another axis."""
    name, record = next(iter(stream_of(manifest).inputs.items()))
    given, wanted = arrays[name].shape, shapes_at(manifest, length_of(manifest, arrays))[name]
    if given != wanted:
        sizes = ", ".join("n" if at == record.axis else str(x) for at, x in enumerate(wanted))
        raise InputError(
            f"input {name!r} has shape {given}, but the bundle takes ({sizes}), where n counts "
            f"positions: {_allowed_lengths(manifest, is_signal=is_signal)}"
        )


def _allowed_lengths(manifest: Manifest, *, is_signal: bool) -> str:
    multiple, most = stream_of(manifest).multiple, manifest.largest_block
    if is_signal:
        return f"a signal must have a positive multiple of {multiple}"
    rule = f"a step takes {multiple} to {most}" if multiple < most else f"a step takes {most}"
    return rule + (f", in multiples of {multiple}" if 1 < multiple < most else "")


def cut(manifest: Manifest, signal: Arrays, start: int, end: int) -> dict[str, Array]:
    """The inputs from `start` to `end`, which count the first streamed input's positions."""
    part, first, last = dict(signal), shapes_at(manifest, start), shapes_at(manifest, end)
    for name, record in stream_of(manifest).inputs.items():
        axis = record.axis
        part[name] = signal[name].take(range(first[name][axis], last[name][axis]), axis)
    return part


def full_block(manifest: Manifest, signal: Arrays) -> dict[str, Array]:
    """A signal's first full block. A shorter signal is repeated to fill it."""
    block, shapes = dict(signal), shapes_at(manifest, manifest.largest_block)
    for name, record in stream_of(manifest).inputs.items():
        block[name] = signal[name].take(range(shapes[name][record.axis]), record.axis, mode="wrap")
    return block


def step_through(bundle: Stepper, signal: Arrays, sizes: Iterable[int]) -> dict[int, Arrays]:
    """Step through a signal in blocks of these sizes. Each result's key is where its block ends."""
    results: dict[int, Arrays] = {}
    start, length, sizes = 0, length_of(bundle.manifest, signal), iter(sizes)
    while start < length:
        end = min(start + next(sizes), length)
        results[end] = bundle.step(cut(bundle.manifest, signal, start, end))
        start = end
    return results


def joined(stream: StreamInterface, blocks: Sequence[Arrays]) -> dict[str, Array]:
    """Join the blocks of each output that has a time axis."""
    return {
        name: np.concatenate([block[name] for block in blocks], output.axis)
        for name, output in stream.outputs.items()
        if output.axis is not None
    }


def run_signal(bundle: Stepper, signal: Arrays, sizes: Iterable[int] = ()) -> dict[str, Array]:
    """Reset, step through a whole signal and flush, which gives what the original model does.

    The blocks are full, unless `sizes` are given. An output without a time axis is the last step's.
    """
    manifest, stream = bundle.manifest, stream_of(bundle.manifest)
    bundle.reset()
    steps = [*step_through(bundle, signal, sizes or repeat(manifest.largest_block)).values()]
    results = dict(steps[-1])
    for name, late in joined(stream, [*steps, bundle.flush()]).items():
        results[name] = np.split(late, [stream.outputs[name].delay], stream.axes[name])[1]
    return results

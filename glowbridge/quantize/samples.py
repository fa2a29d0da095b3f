"""Reads the `--calibration` data, checks it against the network's inputs, and splits it.

One part calibrates the model, and the rest is held out to measure its accuracy.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from glowbridge.core.arrays import (
    Array,
    Arrays,
    in_precision_of,
    lacks_only_ones,
    match_inputs,
    read_arrays,
)
from glowbridge.core.errors import InputError
from glowbridge.core.strings import format_shape, listing
from glowbridge.graph.decoders import no_earlier_tokens
from glowbridge.graph.lengths import Extent, lengths_in, lowest
from glowbridge.graph.network import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Network, shape_of
from glowbridge.graph.values import dtype_of, name_of
from glowbridge.options import Calibration
from glowbridge.quantize.limits import REAL_SAMPLE_LIMITS, SEEDED_SAMPLE_LIMITS, AccuracyLimits

# One sample in this many is kept out of calibration, to measure accuracy on.
_HOLD_OUT_EVERY = 5
_FEW_SAMPLES = 20
_OUTLIER_RATIO = 16  # An outlier this much larger leaves the other samples 4 of their 8 bits.
_SAMPLES_PER_OUTLIER = 20  # Large values that are more frequent than this aren't outliers.


@dataclass(frozen=True)
class Samples:
    """The samples for calibration and for evaluation. Each has the inputs of one call."""

    calibration: Sequence[Arrays]
    evaluation: Sequence[Arrays]
    description: str  # where the evaluation samples come from, such as "held-out"
    notices: Sequence[str] = ()
    has_outliers: bool = False
    expected: Sequence[Arrays] = ()  # the float model's results for `evaluation`, if they are known

    @property
    def are_real(self) -> bool:
        return self.description not in ("seeded", "generated")

    @property
    def limits(self) -> AccuracyLimits:
        return REAL_SAMPLE_LIMITS if self.are_real else SEEDED_SAMPLE_LIMITS


def read_samples(
    data: Calibration, network: Network, fixed: Mapping[str, object], *, hold_out: bool
) -> Samples:
    """Reads and checks the data. Arrays for inputs that `--const` has `fixed` are ignored.

    Without `hold_out`, all the samples serve for evaluation.
    """
    given = read_arrays(data) if isinstance(data, Path) else data
    notices: list[str] = []
    try:
        stacks = _stack_inputs(given, network, fixed, notices)
    except InputError as error:
        where = data if isinstance(data, Path) else "the calibration data"
        raise InputError(f"{where}: {error}") from error
    count = len(next(iter(stacks.values())))
    if network.noise:
        stacks.setdefault(network.noise.seed, np.arange(count, dtype=np.int64))
    samples = [{name: stack[at, ...] for name, stack in stacks.items()} for at in range(count)]
    if not hold_out:
        return Samples((), samples, "given", notices)
    if count == 1:
        notices.append(
            "the calibration data is one sample, so none is held out and the accuracy shown is "
            "flattered; give a hundred or more"
        )
        return Samples(samples, samples, "calibration", notices)
    if count < _FEW_SAMPLES:
        notices.append(f"{count} calibration samples may miss values; give a hundred or more")
    if all((stack == stack.flat[:1]).all() for stack in stacks.values()):
        notices.append("the calibration data holds one value throughout; give real samples")
    outliers = [notice for name in stacks if (notice := _outlier_notice(name, stacks[name]))]
    held = _held_out(count, in_order=any(state.input not in stacks for state in network.states))
    calibration = [sample for at, sample in enumerate(samples) if at not in held]
    evaluation = [samples[at] for at in held]
    return Samples(calibration, evaluation, "held-out", notices + outliers, bool(outliers))


def _outlier_notice(name: str, stack: Array) -> str | None:
    """Returns a notice if a few samples have far larger values than all the others."""
    if stack.dtype.kind != "f":
        return None
    rows = stack.reshape(len(stack), -1)
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1)).astype(np.float64)
    order = np.argsort(-peaks, kind="stable")
    for count in range(max(len(peaks) // _SAMPLES_PER_OUTLIER, 1), 0, -1):
        if 0 < _OUTLIER_RATIO * (usual := peaks[order[count]]) < peaks[order[count - 1]]:
            which = f"sample{'s' * (count > 1)} {listing(map(str, sorted(order[:count])))}"
            return (
                f"the calibration data for {name!r} reaches {peaks.max():.3g} in {which} (counted "
                f"from 0), but only {usual:.3g} in the others. One int8 scale can't serve both, "
                "whichever layers stay float; remove or clip such values"
            )
    return None


def _held_out(count: int, *, in_order: bool) -> range:
    """Returns the indices of the held-out samples.

    They are spread over the data, which may be sorted by class. Samples that are consecutive steps
    (`in_order`) are held out at the end instead.
    """
    if in_order or count < _HOLD_OUT_EVERY:
        return range(count - max(count // _HOLD_OUT_EVERY, 1), count)
    return range(_HOLD_OUT_EVERY - 1, count, _HOLD_OUT_EVERY)


def _stack_inputs(
    given: Mapping[str, ArrayLike], network: Network, fixed: Collection[str], notices: list[str]
) -> dict[str, Array]:
    """Returns each input's samples, stacked along a new first axis."""
    inputs = {name_of(value): value for value in network.model.graph.inputs}
    optional = {*(state.input for state in network.states), *no_earlier_tokens(network)}
    optional |= {network.noise.seed} if network.noise else set()
    needed = [name for name in inputs if name not in optional] or [*inputs]
    parts = match_inputs(given, needed, {*optional, *fixed})
    if "" not in parts:
        (name,) = needed
        files = {file: arrays[name] for file, arrays in parts.items()}
        return {name: _stack_files(inputs[name], files, name in network.channels_last, notices)}
    given = {name: content for name, content in parts[""].items() if name not in fixed}
    fix = f"The model takes {listing(_describe(inputs[name]) for name in needed) or 'no inputs'}"
    if unknown := [name for name in given if name not in inputs]:
        raise InputError(f"it has an array {unknown[0]!r}, which names no input. {fix}")
    if missing := [name for name in needed if name not in given]:
        shapes = [shape_of(output) for output in network.model.graph.outputs]
        if given and shape_of(inputs[missing[0]]) in shapes:
            fix += f". If it is state, pair it with --state {missing[0]}=OUTPUT"
        raise InputError(f"it has no array {missing[0]!r}. {fix}")
    stacks = {}
    for name, content in given.items():
        array = _check_array(inputs[name], content)
        stacks[name] = _stack_samples(inputs[name], array, name in network.channels_last, notices)
    if len({len(stack) for stack in stacks.values()}) != 1:
        counts = listing(f"{len(stack):,} for {name!r}" for name, stack in stacks.items())
        raise InputError(f"each input needs as many samples, but there are {counts or 'none'}")
    return stacks


def _stack_files(
    value: ir.Value, files: Mapping[str, ArrayLike], channels_last: bool, notices: list[str]
) -> Array:
    """Joins the files of a folder. Each holds one sample, or several along a first axis."""
    stacks = []
    for file, content in files.items():
        try:
            array = _check_array(value, content)
            layouts = [shape := _sample_shape(value, array)]
            if channels_last:
                layouts.append(tuple(shape[axis] for axis in TO_CHANNELS_FIRST))
            if any(lacks_only_ones(array.shape, layout) for layout in layouts):
                array = array[np.newaxis]
            stacks.append(_stack_samples(value, array, channels_last, notices))
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
    if len({stack.shape[1:] for stack in stacks}) > 1:
        raise InputError(f"the samples of {value.name!r} differ in length; give them all the same")
    return np.concatenate(stacks)


def _sample_shape(value: ir.Value, array: Array) -> tuple[int, ...]:
    """Returns the input's shape, with the array's size for each open axis that allows it."""
    sizes = list(shape_of(value))
    for axis in range(-min(len(sizes), array.ndim - 1), 0):
        if lowest(sizes[axis]) <= array.shape[axis] <= sizes[axis]:
            sizes[axis] = array.shape[axis]
    # Each row of a batch is a sample of its own where the batch size is open.
    return tuple(max(size.low, 1) if isinstance(size, Extent) else size for size in sizes)


def _check_array(value: ir.Value, content: ArrayLike) -> Array:
    name, dtype = value.name, dtype_of(value)
    try:
        array = np.asarray(content)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name!r} is not an array of numbers ({error})") from error
    array = in_precision_of(name_of(value), array, dtype)
    if array.dtype.newbyteorder("=") != dtype:
        raise InputError(
            f"{name!r} is {array.dtype.name}, but the model takes {dtype}; "
            f"convert it with .astype({dtype.name!r}), scaled as the model expects"
        )
    if not array.size:
        raise InputError(f"{name!r} is empty; give a hundred samples or more")
    if not (finite := np.isfinite(array)).all():
        place = np.unravel_index(np.argmin(finite), array.shape)
        what = "NaN" if np.isnan(array[place]) else "an infinity"
        raise InputError(f"{name!r} holds {what} at {[*map(int, place)]}; leave that sample out")
    return array.astype(dtype, copy=False)


def _stack_samples(value: ir.Value, array: Array, channels_last: bool, notices: list[str]) -> Array:
    taken, shape = shape_of(value), _sample_shape(value, array)
    stack = _reshape_samples(array, shape)
    if stack is None and channels_last:
        stack = _reshape_samples(array, tuple(shape[axis] for axis in TO_CHANNELS_FIRST))
        if stack is not None:
            stack = stack.transpose(0, *(axis + 1 for axis in TO_CHANNELS_LAST))
    if stack is None:
        raise InputError(
            f"{value.name!r} has the shape {format_shape(array.shape)}, but the model takes "
            f"{format_shape(taken)}; give N samples as {format_shape(('N', *taken))}"
            + "".join(f", with {x.name} from {x.low} to {x.high}" for x in lengths_in(taken))
        )
    if stack.size < array.size:
        spare = len(array) % shape[0]
        notices.append(f"the last {spare} rows of {value.name!r} fill no batch and are not used")
    return stack


def _reshape_samples(array: Array, shape: tuple[int, ...]) -> Array | None:
    """Reshapes the array to `(N, *shape)`, or returns None if it doesn't fit.

    A sample may lack axes of length 1, or be one row of a batch.
    """
    if array.shape == shape or (array.ndim and lacks_only_ones(array.shape[1:], shape)):
        return array.reshape(-1, *shape)
    if array.ndim == len(shape) > 1 and array.shape[1:] == shape[1:] and len(array) > shape[0]:
        return array[: len(array) - len(array) % shape[0]].reshape(-1, *shape)
    return None


def _describe(value: ir.Value) -> str:
    return f"{value.name!r} ({dtype_of(value)} {format_shape(shape_of(value))})"

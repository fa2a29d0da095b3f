"""Loads and normalizes a stream's model at one length of signal, and finds a length that it takes.

The user's shapes are those of the largest block, which may be too short for the model to run.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from glowbridge.core.errors import CallError, GlowbridgeError, ModelError, UsageError
from glowbridge.core.strings import format_shape, listing
from glowbridge.graph.network import TO_CHANNELS_LAST, Network, shape_of
from glowbridge.graph.source import Source
from glowbridge.normalize import (
    Analysis,
    BlockError,
    make_step_network,
    trace_network,
)
from glowbridge.options import InputShape, ModelOptions
from glowbridge.pipeline.stream_flags import (
    block_size,
    check_window,
    declared_shapes,
)

_GROWTH = 4  # The first signal has this many blocks, and one that is too short grows by as much.
_FIELDS = 3  # The signal spans this many receptive fields.
_LONGEST = 1 << 18  # A model that fails on shorter signals is tried up to this length.
_REPEATS = 3  # An error that stays the same at this many lengths isn't about the length.
_NUMBERS = re.compile(r"-?\d+")

Load = Callable[[ModelOptions], tuple[Source, ModelOptions]]
Analyze = Callable[[Source, ModelOptions], Analysis]


@dataclass(frozen=True)
class Reading:
    """The model at one length of signal. `options` have the shapes of the largest block."""

    source: Source
    options: ModelOptions
    analysis: Analysis
    blocks: dict[str, int]  # the time axis of each streamed input, in the largest block
    is_fixed: bool  # The model takes no other length.

    @property
    def block(self) -> int:
        return next(iter(self.blocks.values()))

    @cached_property
    def axes(self) -> dict[str, int]:
        whole, axes = self.analysis.network, {}
        ranks = {x.name: len(shape_of(x)) for x in whole.model.graph.inputs}
        for name in self.blocks:
            axis = self.options.stream[name] % ranks[name]
            axes[name] = TO_CHANNELS_LAST.index(axis) if name in whole.channels_last else axis
        return axes

    @cached_property
    def steps(self) -> Network | GlowbridgeError:
        whole, slides = self.analysis.network, self.options.window is not None
        try:
            return make_step_network(whole, self.axes, self.block, slides=slides)
        except BlockError as error:
            return UsageError(f"{error}. {self._fix_for(error.multiple)}")
        except ModelError as error:
            return error

    def _fix_for(self, multiple: int) -> str:
        size, flags = -(-self.block // multiple) * multiple, []
        for value in self.analysis.inputs:
            if (name := str(value.name)) in self.blocks:
                shape = [*shape_of(value)]
                shape[self.axes[name]] = self.blocks[name] * size // self.block
                flags.append(f"--shape {shlex.quote(f'{name}={format_shape(shape)}')}")
        return f"Give it {size}, with {' '.join(flags)} or in the example inputs"

    def longer(self) -> Fraction:
        """Returns the length of the next signal to read, in blocks."""
        _, timeline = trace_network(self.analysis.network, self.axes)
        blocks = Fraction(timeline.length, self.block)
        enough = Fraction(-(-_FIELDS * timeline.receptive_field() // self.block))
        if isinstance(self.steps, Network) and self.steps.stream:
            return max(blocks + Fraction(self.steps.stream.multiple, self.block), enough)
        return max(blocks * _GROWTH, enough)


def first_reading(load: Load, analyze: Analyze, options: ModelOptions) -> Reading:
    """Read the model at the first length that it takes: a few blocks, one block, or many."""
    failures: dict[int, Reading | ModelError] = {}
    limited = replace(options, signal_limit=_LONGEST)
    for blocks in (_GROWTH, 1, *(_GROWTH**power for power in range(2, 11))):
        try:
            source, completed = load(replace(limited, signal_blocks=Fraction(blocks)))
        except CallError as error:  # No other failure to load can be cured by another length.
            failures[blocks] = error
        else:
            try:
                reading = analyzed(source, analyze, completed)
            except ModelError as error:
                failures[blocks] = error
            else:
                if reading.is_fixed or not reading.analysis.blockers:
                    return replace(reading, is_fixed=reading.is_fixed or blocks == 1)
                failures[blocks] = reading
            if source.kind == "pytorch":  # The module has run, so the signal is long enough.
                break
        causes = [*map(_cause, failures.values())]
        if causes[-_REPEATS:] == causes[-1:] * _REPEATS:
            break
    # The last failure is the least likely to come from too short a signal. It is told at the
    # shortest length that has it, where its sizes are nearest to the user's own.
    kind = _NUMBERS.sub("", _cause(failures[blocks]))
    failure = next(x for _, x in sorted(failures.items()) if _NUMBERS.sub("", _cause(x)) == kind)
    if isinstance(failure, ModelError):
        raise failure
    return failure


def _cause(failure: Reading | ModelError) -> str:
    return str(failure.analysis.blockers if isinstance(failure, Reading) else failure)


def window_reading(load: Load, analyze: Analyze, options: ModelOptions) -> Reading:
    """Read the model at the window's length. A failure there may be the flag's fault."""
    advice = (
        f"--window {options.window} gave the model that many positions; "
        "check that this is a length that it takes"
    )
    try:
        reading = read(load, analyze, options, Fraction(1))
    except CallError as error:
        raise ModelError(f"{str(error).rstrip('.')}. {advice}") from error
    if reading.analysis.blockers and not reading.is_fixed and reading.source.kind != "pytorch":
        first, *others = reading.analysis.blockers
        longer = replace(options, window=_GROWTH * max(options.window or 1, reading.block))
        if read(load, analyze, longer, Fraction(1)).analysis.blockers != reading.analysis.blockers:
            blockers = (replace(first, remedy=advice), *others)
            return replace(reading, analysis=replace(reading.analysis, blockers=blockers))
    return reading


def read(load: Load, analyze: Analyze, given: ModelOptions, blocks: Fraction) -> Reading:
    source, options = load(replace(given, signal_blocks=blocks))
    return analyzed(source, analyze, options)


def analyzed(source: Source, analyze: Analyze, options: ModelOptions) -> Reading:
    """Normalize a loaded model at the length of signal that `options` give."""
    declared = declared_shapes(source, options)
    sizes = {name: block_size(name, declared, options) for name in declared}
    lengths = options.signal_lengths(sizes)
    shapes, dims, examples = dict(options.shapes), dict(options.dims), dict(source.examples)
    is_fixed = False
    for name, length in lengths.items():
        axis = options.stream[name]
        if isinstance(size := declared[name][axis], int):
            is_fixed |= size != length or source.kind != "pytorch"
            check_window(name, size, length, options)
            lengths[name] = length = size
        elif size in dims:
            dims[size] = length
        if shape := shapes.get(name):
            resized = [*shape.dims]
            resized[axis] = length
            shapes[name] = InputShape(tuple(resized), shape.dtype)
        if name in examples:
            examples[name] = examples[name].take(np.arange(length), axis, mode="wrap")
    if len({Fraction(lengths[name], sizes[name]) for name in sizes}) > 1:
        raise UsageError(
            f"the blocks of {listing(map(repr, sizes))} must be in the ratio of their lengths in "
            f"the model, {listing(map(str, lengths.values()))}. Give each its size with --shape"
        )
    source = replace(source, examples=examples)
    analysis = analyze(source, replace(options, shapes=shapes, dims=dims))
    if analysis.network.lengths and not analysis.blockers:
        raise UsageError("with --stream, give each of the model's run-time lengths a size: --dim")
    options = replace(options, signal_blocks=Fraction(1), signal_limit=None)
    return Reading(source, options, analysis, sizes, is_fixed)

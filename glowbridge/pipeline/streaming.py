"""The part of loading that `--stream` adds: it reads the model at a whole signal's length.

The user's shapes are those of the largest block, which may be too short for the model to run. And
a graph of fixed shapes can hide a dependence on the length, as in a division by it. So where the
model allows it, it is read at two lengths, and both must give the same step network.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from glowbridge.core.errors import BlockedError, GlowbridgeError, ModelError, UsageError
from glowbridge.core.strings import counted, format_shape, listing
from glowbridge.graph.network import TO_CHANNELS_LAST, Network, shape_of
from glowbridge.graph.source import Source
from glowbridge.normalize import (
    Analysis,
    BlockError,
    analyze_network,
    dependence_on_length,
    make_step_network,
    trace_network,
)
from glowbridge.options import InputShape, ModelOptions
from glowbridge.pipeline.shape_layouts import AnalyzedModel

_GROWTH = 4  # The first signal has this many blocks, and one that is too short grows by as much.
_FIELDS = 3  # The signal spans this many receptive fields.
_LONGEST = 1 << 18  # A model that fails on shorter signals is tried up to this length.
_REPEATS = 3  # An error that stays the same at this many lengths isn't about the length.

Load = Callable[[ModelOptions], tuple[Source, ModelOptions]]
Analyze = Callable[[Source, ModelOptions], Analysis]


@dataclass(frozen=True)
class _Reading:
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


def analyze_stream(load: Load, analyze: Analyze, options: ModelOptions) -> AnalyzedModel:
    """Return the model with the analysis of its step network, or with its blockers."""
    reading = _first_reading(load, analyze, options)
    if not (reading.is_fixed or reading.analysis.blockers or options.window):
        # The first signal may be so short that it is a special case, so it gets a second chance.
        for _ in range(2):
            earlier, reading = reading, _read(load, analyze, options, reading.longer())
            if reading.analysis.blockers or not (error := _disagreement(earlier, reading)):
                break
        else:
            assert error is not None
            return _blocked(reading, error)
    if reading.analysis.blockers:
        return reading.source, reading.analysis
    if isinstance(reading.steps, Network):
        return reading.source, analyze_network(reading.steps, reading.options)
    return _blocked(reading, reading.steps)


def streamed_like(steps: Network, whole: Network) -> Network:
    """Make `whole`, which has inner tensors as outputs, into a stream like the network `steps`."""
    stream = steps.stream
    assert stream is not None
    if stream.window is None:  # An output can't hold time together with another axis.
        _, timeline = trace_network(whole, stream.inputs)
        folded = {value.name for value, time in timeline.times.items() if time.folded > 1}
        whole = replace(whole, model=whole.model.clone())
        for value in [x for x in whole.model.graph.outputs if x.name in folded]:
            whole.model.graph.outputs.remove(value)
    return make_step_network(whole, stream.inputs, stream.block, slides=stream.window is not None)


def _blocked(reading: _Reading, error: GlowbridgeError) -> AnalyzedModel:
    if not isinstance(error, BlockedError):
        raise error
    return reading.source, replace(reading.analysis, blockers=error.blockers)


def _disagreement(first: _Reading, second: _Reading) -> GlowbridgeError | None:
    if isinstance(second.steps, BlockedError):
        return None if str(first.steps) == str(second.steps) else second.steps
    steps = [x.steps for x in (first, second) if isinstance(x.steps, Network)]
    if not steps and str(first.steps) == str(second.steps):
        return None
    wholes = first.analysis.network, second.analysis.network
    blocker = dependence_on_length(wholes, steps, second.axes)
    return BlockedError([blocker]) if blocker else None


def _first_reading(load: Load, analyze: Analyze, options: ModelOptions) -> _Reading:
    """Read the model at the first length that it takes: a few blocks, one block, or many."""
    if options.window:
        return _read(load, analyze, options, Fraction(1))
    failures: list[_Reading | ModelError] = []
    limited = replace(options, signal_limit=_LONGEST)
    for blocks in (_GROWTH, 1, *(_GROWTH**power for power in range(2, 11))):
        try:
            reading = _read(load, analyze, limited, Fraction(blocks))
        except ModelError as error:
            failures.append(error)
        else:
            if reading.is_fixed or not reading.analysis.blockers:
                return replace(reading, is_fixed=reading.is_fixed or blocks == 1)
            failures.append(reading)
        causes = [str(x.analysis.blockers if isinstance(x, _Reading) else x) for x in failures]
        if is_settled := causes[-_REPEATS:] == causes[-1:] * _REPEATS:
            break
    failure = failures[-1 if is_settled else min(1, len(failures) - 1)]
    if isinstance(failure, ModelError):
        raise failure
    return failure


def _read(load: Load, analyze: Analyze, given: ModelOptions, blocks: Fraction) -> _Reading:
    source, options = load(replace(given, signal_blocks=blocks))
    declared = _declared_shapes(source, options)
    sizes = {name: _block_size(name, declared, options) for name in declared}
    lengths = options.signal_lengths(sizes)
    shapes, dims, examples = dict(options.shapes), dict(options.dims), dict(source.examples)
    is_fixed = False
    for name, length in lengths.items():
        axis = options.stream[name]
        if isinstance(size := declared[name][axis], int):
            is_fixed |= size != length or source.kind != "pytorch"
            _check_window(name, size, length, options)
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
    return _Reading(source, options, analysis, sizes, is_fixed)


def _check_window(name: str, size: int, wanted: int, options: ModelOptions) -> None:
    if options.window and size != wanted:
        raise UsageError(
            f"the model is fixed at {size} positions of {name!r}, which --window {options.window} "
            "doesn't give it. Pass the model's own length, or export it with an open time axis"
        )


def _declared_shapes(source: Source, options: ModelOptions) -> dict[str, list[int | str]]:
    """Return the streamed inputs' sizes and named dimensions, in the model's order."""
    graph = source.proto.graph
    fixed = {*(tensor.name for tensor in graph.initializer), *options.constants}
    inputs = {x.name: x.type.tensor_type for x in graph.input if x.name not in fixed}
    for name in options.stream.keys() - inputs.keys():
        known = listing(map(repr, inputs))
        raise UsageError(f"--stream names {name!r}, but the model's inputs are {known}")
    declared: dict[str, list[int | str]] = {}
    for name, tensor in inputs.items():
        if (axis := options.stream.get(name)) is None:
            continue
        declared[name] = [d.dim_value if d.dim_value > 0 else d.dim_param for d in tensor.shape.dim]
        if not tensor.HasField("shape") and name in options.shapes:
            declared[name] = [""] * len(options.shapes[name].dims)
        rank, shape = len(declared[name]), options.shapes.get(name)
        if not -rank <= axis < rank and (shape or tensor.HasField("shape")):
            raise UsageError(
                f"--stream {name}={axis} names no axis: {name!r} has {counted(rank, 'dimension')}. "
                f"Give the one that is time, from 0 to {rank - 1}, or -1 for the last"
            )
        if shape and len(shape.dims) != rank:
            raise UsageError(f"--shape {name}={shape} must have {counted(rank, 'dimension')}")
    return declared


def _block_size(name: str, declared: dict[str, list[int | str]], options: ModelOptions) -> int:
    axis = options.stream[name]
    if name in options.shapes:
        return options.shapes[name].dims[axis]
    size = declared[name][axis] if declared[name] else ""
    sizes = {
        dim: given
        for other in declared.keys() & options.shapes.keys()
        for dim, given in zip(declared[other], options.shapes[other].dims, strict=True)
        if dim
    }
    found = options.dims.get(size, sizes.get(size)) if isinstance(size, str) else size
    if isinstance(found, int):
        return found
    pattern = format_shape(dim if isinstance(dim, int) else "N" for dim in declared[name] or "NN")
    raise UsageError(
        f"the time axis of {name!r} is open. Give it the size of the largest block, with "
        f"--shape {shlex.quote(f'{name}={pattern}')}"
    )

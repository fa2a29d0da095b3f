"""Accepts a 4-D `--shape` in either axis order when `--layout nhwc` is given.

A shape is first taken in the model's own order. If the model doesn't load that way, shapes are
tried as channels-last, the order of the bundle's inputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, islice

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.graph.network import TO_CHANNELS_FIRST
from glowbridge.graph.source import Source
from glowbridge.normalize import Analysis
from glowbridge.options import ModelOptions

AnalyzedModel = tuple[Source, Analysis]

_MAX_ATTEMPTS = 8


def load_trying_both_layouts(
    read: Callable[[ModelOptions], AnalyzedModel], options: ModelOptions
) -> AnalyzedModel:
    """Return the first attempt that works, or else the one with the fewest blockers."""
    errors, blocked = [], []
    for names in islice(_choices(options), _MAX_ATTEMPTS):
        try:
            source, analysis = read(_with_channels_first(options, names))
        except (UsageError, ModelError) as error:
            errors.append(error)
            continue
        resolved = dict(zip(options.shapes, source.with_shape_named(options).shapes, strict=True))
        if analysis.blockers:
            blocked.append((source, analysis))
        elif analysis.network.channels_last.issuperset(resolved[name] for name in names):
            return source, analysis
    if not blocked:
        raise errors[0]
    return min(blocked, key=lambda attempt: len(attempt[1].blockers))


def _choices(options: ModelOptions) -> Iterator[tuple[str, ...]]:
    """Yield each set of inputs whose shapes may be channels-last, starting with the empty set."""
    shapes = options.shapes if options.layout else {}
    names = [name for name, shape in shapes.items() if len(shape.dims) == len(TO_CHANNELS_FIRST)]
    for count in range(len(names) + 1):
        yield from combinations(names, count)


def _with_channels_first(options: ModelOptions, names: tuple[str, ...]) -> ModelOptions:
    shapes = dict(options.shapes)
    for name in names:
        dims = tuple(shapes[name].dims[axis] for axis in TO_CHANNELS_FIRST)
        named = {TO_CHANNELS_FIRST.index(axis): n for axis, n in shapes[name].names.items()}
        shapes[name] = replace(shapes[name], dims=dims, names=named)
    return replace(options, shapes=shapes)

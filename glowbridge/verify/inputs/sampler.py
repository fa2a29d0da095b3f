"""Draws seeded random inputs for a model.

No one distribution suits every model, so the samples rotate through several patterns: noise and
patches at various scales. Integer inputs stay within the ranges that `ranges.py` infers, and some
samples are partly zero (`zero_patterns.py`).
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.lengths import Extent
from glowbridge.graph.loaded_model import Layout, LoadedModel
from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.trees import ML
from glowbridge.verify.inputs import zero_patterns
from glowbridge.verify.inputs.features import feature_rows
from glowbridge.verify.inputs.lengths import describe, random_lengths, value_at
from glowbridge.verify.inputs.ranges import Range, input_quantization, valid_range
from glowbridge.verify.inputs.zero_patterns import ZeroPattern

_Shape = tuple[int, ...]
_NARROW_RANGE = 1 << 16  # A range narrower than this is sampled in full, whatever the pattern.
_LARGEST_TABLE = 1 << 22  # Every row of a look-up table up to this size is tried in turn.


def _patches(random: Generator, shape: _Shape) -> Array:
    """Values in 0..1 that form patches. Pooling would average plain noise away, but not these."""
    layers = []
    for _ in range(2):
        cells = [round(max(size, 1) ** random.random()) for size in shape]
        picks = [np.arange(size) * count // size for size, count in zip(shape, cells, strict=True)]
        layers.append(np.asarray(random.random(cells))[np.ix_(*picks)])
    # The mix is mostly patches, with a little noise. Its weights sum to 1.
    return np.asarray(0.7 * layers[0] + 0.25 * layers[1] + 0.05 * random.random(shape))


def _around_zero(levels: Array, quantization: QuantizationParameters, whole: Range | None) -> Array:
    """Turn offsets from the zero point, in quantization levels, into an input's values.

    For an integer input they point to the wider side of the zero point, which matters when they all
    have one sign.
    """
    if whole is None:
        return levels * float(quantization.scale)
    zero = int(quantization.zero_point)
    sign = 1 if whole.high - zero >= (whole.high - whole.low) // 2 else -1
    return np.asarray(np.clip(np.rint(zero + sign * levels), whole.low, whole.high))


@dataclass(frozen=True)
class _Pattern:
    name: str
    floats: Callable[[Generator, _Shape], Array]
    integers: Range  # The range for integer inputs that the graph does not bound.
    levels: float  # The quantization levels that one unit of `floats` spans in a quantized input.


_PATTERNS = (
    _Pattern("unit noise", lambda r, s: r.standard_normal(s), Range(-9, 9), 20),
    _Pattern("patches in 0..1", _patches, Range(0, 1), 128),
    _Pattern("small noise", lambda r, s: 0.03 * r.standard_normal(s), Range(0, 3), 100),
    _Pattern("patches in 0..255", lambda r, s: 255 * _patches(r, s), Range(0, 255), 1),
    _Pattern("patches in -2..2", lambda r, s: 4 * _patches(r, s) - 2, Range(-128, 127), 40),
    _Pattern("noise in 0..1", lambda r, s: r.random(s), Range(0, 9), 255),
    _Pattern("large noise", lambda r, s: 10 * r.standard_normal(s), Range(-32768, 32767), 8),
    _Pattern("noise in -0.3..0.3", lambda r, s: r.uniform(-0.3, 0.3, s), Range(1, 100), 30),
)
PATTERN_COUNT = len(_PATTERNS)
# `Sampler.rescaled` multiplies its samples by each of these in turn.
_FACTORS = (1e-3, 1e2, 1e-6, 1e-8, 1e3)


@dataclass(frozen=True)
class Sample:
    """The inputs of one call, with a description for error messages."""

    description: str
    arrays: Arrays
    # An all-zero sample may show a fault, but exercises few of the weights.
    is_all_zeros: bool = False

    def without_signs(self) -> "Sample":
        return self._with_floats(np.abs, "made positive")

    def times(self, factor: float) -> "Sample":
        return self._with_floats(lambda x: x * factor, f"times {factor:g}")

    def _with_floats(self, change: Callable[[Array], Array], how: str) -> "Sample":
        floats = {k: x for k, x in self.arrays.items() if x.dtype.kind == "f"}
        with np.errstate(over="ignore"):
            arrays = {**self.arrays, **{k: np.asarray(change(x)) for k, x in floats.items()}}
        return replace(self, description=f"{self.description}, {how}", arrays=arrays)


class Sampler:
    """Draws values for a model's inputs. The same seed always gives the same values."""

    def __init__(self, loaded: LoadedModel, *, with_state: bool = False, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._zero_random = np.random.default_rng([seed, 1])
        self._network = loaded.network
        self._lengths = random_lengths(loaded.network, np.random.default_rng([seed, 2]))
        skipped = {} if with_state else loaded.resets
        self._layouts = {k: layout for k, layout in loaded.inputs.items() if k not in skipped}
        inputs = loaded.network.model.graph.inputs
        self._ranges = {str(value.name): valid_range(value) for value in inputs}
        self._caches = {s.input: s.cache for s in loaded.network.states if s.cache}
        for cache in self._caches.values():
            self._ranges[cache.length] = Range(0, cache.capacity - cache.count, is_index=True)
        self._quantization = {str(value.name): input_quantization(value) for value in inputs}
        self._tables = {
            name: np.arange(found.low, found.high + 1)
            for name in self._layouts
            if (found := self._ranges[name]) and found.is_index
            if not isinstance(found.high, Extent) and found.high - found.low < _LARGEST_TABLE
        }
        is_classical = any(entry.domain == ML for entry in loaded.source.proto.opset_import)
        self._features = {
            str(value.name): rows
            for value in (inputs if is_classical else ())
            if value.name in self._layouts and not self._ranges[str(value.name)]
            if (rows := feature_rows(value, self._random)) is not None
        }
        self._rows = {name: self._shuffled_forever(rows) for name, rows in self._tables.items()}

    @property
    def calls_to_cover_tables(self) -> int:
        """After this many samples, every row of every table has been looked up."""
        # A random run-time length averages a third of its bound, so a quarter leaves a margin.
        typical = {n.name: max(n.low, n.high // 4) for n in self._network.lengths}
        sizes = {
            name: max(value_at(math.prod(self._layouts[name][1]), typical), 1)
            for name in self._tables
        }
        return max((math.ceil(len(r) / sizes[k]) for k, r in self._tables.items()), default=0)

    def samples(self, count: int, in_a_row: int = 1) -> Iterator[Sample]:
        """`count` samples without zero patterns. The distribution changes every `in_a_row`."""
        return self._drawn([None] * count, in_a_row)

    def calls(self, count: int) -> Iterator[Sample]:
        """Inputs for separate calls, some of which are partly or wholly zero."""
        return self._drawn(zero_patterns.for_calls(count), 1)

    def steps(self, count: int) -> Iterator[Sample]:
        """A stream's inputs, which keep each distribution for a while and have all-zero pauses."""
        return self._drawn(zero_patterns.for_steps(count), max(count // PATTERN_COUNT, 1))

    def at_lengths(self, lengths: Sequence[Mapping[str, int]]) -> Iterator[Sample]:
        """One sample for each choice of the run-time lengths. Other samples have random ones."""
        return self._drawn([None] * len(lengths), 1, lengths)

    def rescaled(self, count: int) -> Iterator[Sample]:
        """Samples whose floats are far smaller or larger than usual.

        Where the floats are smaller, integers with no known range become 0 or 1, since they may be
        codes or counts.
        """
        free = [name for name in self._layouts if self._ranges[name] and self._zero(name) == 0]
        for sample, factor in zip(self.samples(count), itertools.cycle(_FACTORS)):
            bits = {name: np.asarray(sample.arrays[name] % 2) for name in free if factor < 1}
            yield replace(sample, arrays={**sample.arrays, **bits}).times(factor)

    def _drawn(
        self,
        choices: Iterable[ZeroPattern | None],
        in_a_row: int,
        chosen_lengths: Iterable[Mapping[str, int]] | None = None,
    ) -> Iterator[Sample]:
        pairs = zip(choices, chosen_lengths or self._lengths, strict=False)
        for index, (choice, lengths) in enumerate(pairs):
            pattern = _PATTERNS[index // in_a_row % PATTERN_COUNT]
            shapes = {
                name: tuple(value_at(size, lengths) for size in shape)
                for name, (_, shape) in self._layouts.items()
            }
            arrays = self._draw_all(shapes, pattern, lengths)
            kind = pattern.name
            if self._features and index % 3 < 2:
                kind = "features near the model's own numbers"
                for name, rows in self._features.items():
                    arrays[name] = self._random.choice(rows, shapes[name][0])
            description = f"random input {index + 1}{describe(lengths)}, {kind}"
            zeros = {k: zero for k in arrays if (zero := self._zero(k)) is not None}
            if choice and zeros:
                for name, zero in zeros.items():
                    mask = choice.mask(self._zero_random, shapes[name])
                    arrays[name] = np.where(mask, zero, arrays[name])
                description += f", {choice.name}"
            typed = {k: np.asarray(x).astype(self._layouts[k][0]) for k, x in arrays.items()}
            all_zeros = choice is zero_patterns.ALL_ZEROS and len(zeros) == len(arrays) > 0
            yield Sample(description, typed, is_all_zeros=all_zeros)

    def _zero(self, name: str) -> int | None:
        """The value that stands for zero in an input, or None for an index, mask or setting."""
        found, quantization = self._ranges[name], self._quantization[name]
        if found is None:
            return 0
        if found.is_index or found.mask or found.cases:
            return None
        zero = int(quantization.zero_point) if quantization else 0
        return zero if found.low <= zero <= found.high else None

    def _draw_all(
        self, shapes: Mapping[str, _Shape], pattern: _Pattern, lengths: Mapping[str, int]
    ) -> dict[str, Array]:
        """Caches are many and large, so those of one kind are rotated copies of one draw."""
        arrays: dict[str, Array] = {}
        drawn: dict[Layout, Array] = {}
        for name, shape in shapes.items():
            layout = self._layouts[name]
            if name in self._caches and layout in drawn:
                arrays[name] = np.roll(drawn[layout], self._random.integers(math.prod(shape) + 1))
                continue
            arrays[name] = self._draw(name, shape, pattern, lengths)
            if name in self._caches:
                drawn[layout] = arrays[name].astype(layout[0])
        return arrays

    def _draw(
        self, name: str, shape: _Shape, pattern: _Pattern, lengths: Mapping[str, int]
    ) -> Array:
        if found := self._ranges[name]:  # An index into an open axis stays below its length.
            low = value_at(found.low, lengths)
            found = replace(found, low=low, high=max(low, value_at(found.high, lengths)))
        if (quantization := self._quantization[name]) and name not in self._rows:
            levels = pattern.levels * pattern.floats(self._random, shape)
            return _around_zero(levels, quantization, found)
        if found is None:
            return pattern.floats(self._random, shape)
        if found.is_length and len(shape) == 1 and shape[0] and self._random.random() < 0.6:
            # PyTorch may insist that lengths are sorted, and that the longest fills the input.
            others = self._random.integers(found.low, found.high, shape[0] - 1, endpoint=True)
            return np.array([found.high, *sorted(others, reverse=True)])
        if name in self._rows:
            rows = itertools.islice(self._rows[name], math.prod(shape))
            return np.fromiter(rows, np.int64).reshape(shape)
        if found.mask:
            return self._mask(shape)
        in_full = found.high - found.low < _NARROW_RANGE or found.is_index
        chosen = found if in_full else found & pattern.integers
        drawn = self._random.integers(chosen.low, chosen.high, shape, endpoint=True)
        if not found.cases:
            return drawn
        cases = self._random.choice(sorted(found.cases), shape)
        # A random share of the elements gets values that the graph tests for. The share can exceed
        # 1, so that all of them do in a third of the samples.
        return np.where(self._random.random(shape) < self._random.uniform(0, 1.5), cases, drawn)

    def _mask(self, shape: _Shape) -> Array:
        # The density can exceed 1, so that some masks are all true.
        mask = np.asarray(self._random.random(shape) < self._random.uniform(0.3, 1.2))
        if mask.size > 1:  # A single value is a switch, to be tried both ways.
            # Keep one element of each row, since a softmax over a fully masked row is undefined.
            mask[..., 0] |= ~mask.any(axis=-1) if shape[-1] > 1 else not mask.any()
        return mask

    def _shuffled_forever(self, rows: Array) -> Iterator[int]:
        """Yield the first and last rows, then the rest in random order, then reshuffle forever."""
        yield from np.unique(rows[[0, -1]])
        yield from self._random.permutation(rows[1:-1])
        while True:
            yield from self._random.permutation(rows)

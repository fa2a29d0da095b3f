"""The checks of a stream: blocks of random lengths against the original on the whole signal."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime.streams import cut, length_of, stream_of
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.comparison.tolerance import MARGIN, TOLERANCE, distance, scaled_error
from glowbridge.verify.inconclusive import GIVEN_INPUTS, why_inconclusive
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sample, Sampler
from glowbridge.verify.report import Check
from glowbridge.verify.streams.blocks import Feed
from glowbridge.verify.verifier import Verifier

_LEAST_SIGNALS, _MOST_SIGNALS = 4, 2 * PATTERN_COUNT
_MOST_STEPS = 4000  # Over all signals, were the blocks full, since each step has a cost of its own.
_WINDOWS = 3  # The length of a signal under `--window`, in windows.


class StreamVerifier(Verifier):
    """`loaded` is the whole-signal model, at the length of the signals that are compared."""

    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        if inputs is not None:
            yield self._check(GIVEN_INPUTS, [Sample(GIVEN_INPUTS, inputs)])
            return
        manifest = self._bundle.manifest
        length = length_of(manifest, next(Sampler(self.loaded).samples(1)).arrays)
        window = stream_of(manifest).window
        name = f"windows of {window}" if window else f"signals of {length}"
        name += " in random blocks" if window else " in random blocks, flushed"
        affordable = _MOST_STEPS * manifest.largest_block // length
        count = self._calls(_LEAST_SIGNALS, min(_MOST_SIGNALS, max(affordable, _LEAST_SIGNALS)))
        for samples in self._batches(count):
            if not why_inconclusive(check := self._check(name, samples)):
                break
        yield check

    def _batches(self, count: int) -> Iterator[list[Sample]]:
        """Yield the usual signals, then others for a model that can't take those."""
        yield from (
            self._lengthened([*draw(Sampler(self.loaded, seed=seed), count)])
            for seed, draw in enumerate((Sampler.calls, Sampler.rescaled))
        )
        positive = [sample.without_signs() for sample in Sampler(self.loaded).samples(count)]
        yield self._lengthened(positive)

    def _lengthened(self, samples: Sequence[Sample]) -> list[Sample]:
        """Under a window, follow each sample with the next ones, so that it has room to slide."""
        stream, signals = stream_of(self._bundle.manifest), []
        if stream.window is None:
            return [*samples]
        for first, sample in enumerate(samples):
            parts = [samples[(first + at) % len(samples)].arrays for at in range(_WINDOWS)]
            long = {k: np.concatenate([x[k] for x in parts], stream.axes[k]) for k in stream.inputs}
            length = length_of(self._bundle.manifest, long) // stream.multiple * stream.multiple
            arrays = cut(self._bundle.manifest, {**sample.arrays, **long}, 0, length)
            signals.append(Sample(sample.description, arrays))
        return signals

    def _check(self, name: str, samples: Sequence[Sample]) -> Check:
        bundle, reference = self._bundle, self._original
        comparator = Comparator(name, reference, self.loaded.network)
        for number, sample in enumerate(self._with_progress("signal", samples, len(samples))):
            # A reset in the middle of one signal must leave no trace in the next.
            earlier = samples[number - 1].arrays if number % 2 else None
            feed, end, arrays = Feed(sample.arrays, number, earlier), 0, sample.arrays
            try:
                for end, (given, actual) in feed.results(bundle).items():  # noqa: B007
                    arrays = {**self.loaded.resets, **given}
                    self._compare(comparator, arrays, actual, sample)
            except RunError as refusal:
                comparator.skip(refusal)
            except (Mismatch, InputError) as error:
                where = f"{sample.description}, {feed.describe(bundle.manifest, end)}"
                # A fresh bundle needs an earlier signal too, to show a reset that does too little.
                again = replace(feed, earlier=samples[number - 1].arrays) if number else feed
                call = error.call if isinstance(error, Mismatch) else None
                if call and not call.fault:  # Otherwise a layer is wrong on the whole signal.
                    call = replace(call, in_blocks=partial(again.result_at, end))
                return comparator.result(
                    f"{error} ({where})", call and replace(call, arrays=arrays)
                )
        return comparator.result()

    def _compare(
        self, comparator: Comparator, arrays: Arrays, actual: Arrays, sample: Sample
    ) -> None:
        reference, hidden = self._original, {state.output for state in self.loaded.network.states}
        expected = {name: x for name, x in reference.run(arrays).items() if name not in hidden}
        is_inexact = self.layerwise and not self.layerwise.report().bit_exact
        if is_inexact and self._is_rounding(arrays, actual, expected):
            comparator.add_explained(actual, expected)
        else:
            measure = partial(self._noise.of_call, reference, arrays, expected)
            comparator.add(actual, expected, measure, sample.is_all_zeros)
        if not sample.is_all_zeros:
            self._variation.add(expected)

    def _is_rounding(self, arrays: Arrays, actual: Arrays, expected: Arrays) -> bool:
        """Whether the outputs differ, but no more than when a float layer rounds otherwise.

        The reference has the integers of a bundle of the whole signal. A float layer that sums in
        another order may tip one of them over, as it does in the perturbed model.
        """
        if any(actual[name].shape != x.shape for name, x in expected.items()):
            return False
        differing = [name for name, x in expected.items() if not _is_close(actual[name], x)]
        if not differing:
            return False
        plain = self._plain
        trials = [*(self._noise.of_call(plain, arrays, plain.run(arrays)) or ())]
        return all(
            _is_within(
                distance(actual[name], expected[name]),
                [distance(one[name], other[name]) for one, other in trials],
            )
            for name in differing
        )


def _is_close(actual: Array, expected: Array) -> bool:
    return scaled_error(actual, expected) <= (TOLERANCE if expected.dtype.kind == "f" else 0)


def _is_within(gaps: Array, noises: Iterable[Array]) -> bool:
    """Whether some trial moved the output as much in all, and nearly as far at any one place."""
    sums, peaks = np.array([(x.sum(), x.max()) for x in noises] or [(0, 0)]).max(axis=0)
    return bool(np.isfinite(sums) and gaps.sum() <= 2 * sums and gaps.max() <= MARGIN / 2 * peaks)

"""The checks that any bundle but a stream gets: single calls, on seeded and on given inputs.

A bundle with run-time lengths also gets calls at their edges.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime.inputs import calls_from_files
from glowbridge.verify.budget import lengths_within_budget
from glowbridge.verify.inconclusive import (
    GIVEN_INPUTS,
    always_empty,
    why_inconclusive,
)
from glowbridge.verify.inputs.closing import with_closing_token
from glowbridge.verify.inputs.lengths import HUGE_BYTE, NAN_BYTE, edge_lengths
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sample, Sampler
from glowbridge.verify.lengths.refusals import with_regions
from glowbridge.verify.quantized.end_to_end import check_against_rounded
from glowbridge.verify.report import Check
from glowbridge.verify.single_calls import check_calls
from glowbridge.verify.verifier import Verifier

CALLS = 64  # The size of a check, for a model that is cheap enough to run that often.
# The lengths that are tried cost as much as this many calls at the longest.
_LEAST_EDGE_CALLS, _MOST_EDGE_CALLS = 6, 128
_FURTHER_TRIES = 8  # The number of retries under an emulator, where each has only a few calls.


class CallVerifier(Verifier):
    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        bundle, loaded, noise = self._bundle, self.loaded, self._noise
        if inputs is not None:
            given = []
            for file, arrays in calls_from_files(bundle.manifest, inputs).items():
                # This raises if the user's arrays don't fit, which is no failure of the bundle.
                bundle.run(arrays)
                typed = {k: np.asarray(array, loaded.inputs[k][0]) for k, array in arrays.items()}
                given.append(Sample(file or GIVEN_INPUTS, typed))
            reference = self._stateful if loaded.lifted & typed.keys() else self._original
            yield check_calls(GIVEN_INPUTS, bundle, reference, given, noise, self._variation)

        count = self._calls(PATTERN_COUNT, max(CALLS, Sampler(loaded).calls_to_cover_tables))
        runs = self._runs(self._with_example(Sampler(loaded).calls(count)), count)
        further = self._further_samples(count)
        if not why_inconclusive(runs, may_be_empty=True):  # Other scales may fill an empty output.
            further = iter([[*Sampler(loaded).rescaled(count)]] if always_empty([runs]) else [])
        while why_inconclusive(runs) and (samples := next(further, None)):
            tried = self._runs(samples, len(samples))
            runs = runs if why_inconclusive(tried) and tried.calls <= runs.calls else tried
        yield runs
        if loaded.network.lengths and (at_edges := self._at_edge_lengths()):
            yield at_edges
        if self._variation.warnings() and (scaled := self._at_other_scales(count)):
            yield scaled
        if self.layerwise and (end_to_end := self.layerwise.end_to_end_check()):
            yield end_to_end
        if loaded.source.run_rounded:
            yield check_against_rounded(loaded)

    def _runs(self, samples: Iterable[Sample], count: int, name: str | None = None) -> Check:
        name = name or ("runs after reset" if self.loaded.network.states else "runs")
        drawn = self._with_progress("input", with_closing_token(samples, self._bundle), count)
        return check_calls(name, self._bundle, self._original, drawn, self._noise, self._variation)

    def _at_edge_lengths(self) -> Check | None:
        """Run at the shortest and longest lengths and around each tile's edge, amid garbage."""
        loaded, bundle = self.loaded, with_regions(self._bundle)
        wanted = edge_lengths(loaded.network, bundle.manifest.plan.tile_edges)
        share = self._calls(_LEAST_EDGE_CALLS, _MOST_EDGE_CALLS)
        chosen = lengths_within_budget(loaded.network, wanted, share)
        drawn = with_closing_token(Sampler(loaded, seed=4).at_lengths(chosen), bundle)
        samples = self._with_progress("length", drawn, len(chosen))
        name, fills = "runs at the edges of the lengths", (NAN_BYTE, HUGE_BYTE)
        check = check_calls(name, bundle, self._original, samples, self._noise, fills=fills)
        if why_not := why_inconclusive(check, may_be_empty=True):
            self._notes.append(f"{why_not}. Only random lengths were compared")
            return None
        if check.refusal:
            self._notes.append(f"{name}: some were not compared: {check.refusal}")
        return check

    def _further_samples(self, count: int) -> Iterator[list[Sample]]:
        """Yield more batches of samples, to try when the first batch was inconclusive.

        A model that takes settings beside its data, or logarithms of it, accepts few random inputs.
        """
        sampler = Sampler(self.loaded)
        if not self._budget:
            if count < CALLS:
                yield [*sampler.samples(CALLS)]
            yield [*sampler.rescaled(CALLS)]
            return
        usable = filter(self._is_usable, chain(sampler.samples(CALLS), sampler.rescaled(CALLS)))
        for _ in range(_FURTHER_TRIES):
            yield [*islice(usable, count)]

    def _is_usable(self, sample: Sample) -> bool:
        """Whether the reference gives finite outputs, which is quicker to try than the emulator."""
        try:
            outputs = self._plain.run({**self.loaded.resets, **sample.arrays})
        except RunError:
            return False
        return all(not array.size or np.isfinite(array).any() for array in outputs.values())

    def _at_other_scales(self, count: int) -> Check | None:
        """Try much smaller and larger inputs, which may move a constant or saturated output."""
        if not any(dtype.kind == "f" for dtype, _ in self.loaded.inputs.values()):
            return None
        count = min(count, 2 * PATTERN_COUNT)
        check = self._runs(Sampler(self.loaded).rescaled(count), count, "runs at other scales")
        return None if why_inconclusive(check) else check

"""Adds the checks of state to those of single calls: random states, and many steps in a row."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress

from glowbridge.core.arrays import Arrays
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.verify.call_verifier import CALLS, CallVerifier
from glowbridge.verify.inconclusive import (
    why_inconclusive,
)
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sample, Sampler
from glowbridge.verify.references import loading
from glowbridge.verify.report import RANDOM_STATES, Check
from glowbridge.verify.single_calls import check_calls
from glowbridge.verify.state import streams
from glowbridge.verify.state.decoding import check_decoding
from glowbridge.verify.state.short_steps import check_short_steps

# These are the sizes of the checks, for a model that is cheap enough to run that often.
_STEPS = 256
_SHORT_STEP_SAMPLES = 10
_FEWEST_WITH_ENCODER = 3


class StateVerifier(CallVerifier):
    """A bundle without state gets only the single calls, unless its module changes itself."""

    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        yield from super()._checks(inputs)
        bundle, loaded, noise = self._bundle, self.loaded, self._noise
        if loaded.source.run_calls and not loaded.lifted and not self.layerwise:
            yield self._consecutive_calls()
        if not loaded.network.states:
            return

        # In an encoder-decoder, each of these calls repeats the encoder, which is checked already.
        least = _FEWEST_WITH_ENCODER if loaded.network.handed_on else PATTERN_COUNT
        count = self._calls(least, CALLS)
        states = Sampler(loaded, with_state=True, seed=1).calls(count)
        drawn = self._with_progress("state", states, count)
        with self.layerwise.from_random_states() if self.layerwise else nullcontext():
            from_states = check_calls(RANDOM_STATES, bundle, self._stateful, drawn, noise)
        if why_not := why_inconclusive(from_states, may_be_empty=True):
            # A random array may not be a valid state. The stream of steps below reaches only valid
            # states, and that check must be conclusive.
            self._notes.append(f"{why_not}. The stream of steps is the only check of other states")
        else:
            yield from_states

        for stream in self._streams(self._calls(2 * least, _STEPS)):
            if not why_inconclusive(stepped := self._steps(stream)):
                break
        yield stepped
        if (run_sequence := loaded.source.run_sequence) and (room := bundle.manifest.capacity):
            self._progress("verifying against one long run")
            count = self._calls(2 * least, max(room, 2 * PATTERN_COUNT))
            yield check_decoding(bundle, run_sequence, self._stateful, count, noise)
        if steps := bundle.manifest.steps:
            count = min(self._calls(PATTERN_COUNT, _SHORT_STEP_SAMPLES), len(stream))
            # Reuse the stream's inputs, since the model is known to accept them.
            spread = stream[:: len(stream) // count][:count]
            drawn = self._with_progress("short step", spread, count)
            yield check_short_steps(bundle, steps, self._stateful, drawn, noise)
        if loaded.lifted and loaded.network.streamable:
            self._progress("verifying against one long run")
            if check := self._long_run(stream):
                yield check

    def _consecutive_calls(self) -> Check:
        self._progress("verifying against consecutive calls")
        for stream in self._streams(self._calls(2 * PATTERN_COUNT, _STEPS)):
            check = streams.check_consecutive_calls(
                self._bundle, self._original, stream, self._noise
            )
            if not why_inconclusive(check):
                break
        return check

    def _streams(self, count: int) -> Iterator[list[Sample]]:
        """Yield the usual stream of inputs, then fallbacks for a model that can't take it."""
        yield list(Sampler(self.loaded, seed=2).steps(count))
        # One logarithm of a negative number or of zero leaves a NaN or an infinity in the state
        # forever.
        stream = list(Sampler(self.loaded, seed=2).samples(count, max(count // PATTERN_COUNT, 1)))
        yield [sample.without_signs() for sample in stream]
        for example in self._with_example(()):
            arrays = {k: x for k, x in example.arrays.items() if k not in self.loaded.resets}
            yield [Sample(example.description, arrays)] * count

    def _steps(self, stream: list[Sample]) -> Check:
        samples = self._with_progress("step", stream, len(stream))
        return streams.check_steps(
            self._bundle, self._stateful, samples, self._noise, self._variation
        )

    def _long_run(self, stream: list[Sample]) -> Check | None:
        """Compare the steps with one long run of the original, or note why that can't be done."""

        def against(reference: loading.Reference) -> Check:
            return streams.check_long_run(
                self._bundle, reference, self._stateful, stream, self._noise
            )

        cause = "it is fixed to the length of one step"
        try:
            if not self.layerwise:
                return against(self._original)
            cause = "a quantized model is compared layer by layer, at the compiled length"
        except streams.IllConditioned:
            cause = "it is ill-conditioned, so its result is lost in rounding noise"
        except RunError:
            with suppress(RunError, streams.IllConditioned):
                check = against(loading.any_length_reference(self.loaded))
                if not check.failure:
                    return check
                # The model's layers may rely on the declared length, so the bundle is not to blame.
                cause += ", and computes something else when given more"
        self._notes.append(f"the steps are not compared with one long run of the original: {cause}")
        return None

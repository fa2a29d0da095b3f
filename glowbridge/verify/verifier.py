"""Decides which checks a bundle gets, and what their results add up to."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from glowbridge import runtime
from glowbridge.bundle.folder import checksum, read_manifest
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.errors import GlowbridgeError
from glowbridge.progress import Progress, silent
from glowbridge.runtime.emulators import CALL_SECONDS
from glowbridge.runtime.runner import FaultError
from glowbridge.sessions import Refused
from glowbridge.verify import references
from glowbridge.verify.budget import calls_within_budget
from glowbridge.verify.calls import Variety, check_calls
from glowbridge.verify.decoders import check_decoding
from glowbridge.verify.emulated import EmulatedBudget
from glowbridge.verify.faults import Making, Tracer
from glowbridge.verify.inputs import PATTERN_COUNT, Sample, Sampler
from glowbridge.verify.lengths import check_short_steps
from glowbridge.verify.noise import Noise
from glowbridge.verify.quantized import Guide, NoProbe, find_points, trace_quantized
from glowbridge.verify.report import Check, Fault, Verification
from glowbridge.verify.streams import Swamped, check_long_run, check_steps
from glowbridge.verify.subject import Arrays, Layout, Subject
from glowbridge.wording import spell_dims

_GIVEN = "the given inputs"
_CALLS = 64
_STEPS = 256
_CUT_SAMPLES = 10
_GUIDED_WORK = 3  # A call runs the model three times, beside the statement.
_FOREIGN = (
    "other tools or flags made this object, and it rounds otherwise than a fresh build, so only "
    "its outputs are compared; compile it again to have each quantized layer checked"
)


def verify_bundle(
    folder: Path,
    subject: Subject,
    inputs: Arrays | None = None,
    *,
    pybind: bool = False,
    making: Making | None = None,
    progress: Progress = silent,
) -> Verification:
    """Compare the bundle in `folder` with `subject`, on seeded inputs and on `inputs`.

    Given `making`, a failure is traced to its stage and layer.
    """
    manifest = read_manifest(folder)
    if difference := _interface_difference(manifest, subject):
        return Verification(status="failed", reason=difference)
    budget = EmulatedBudget.of(manifest, subject.network)
    if reason := runtime.why_not_runnable(manifest) or (budget.refusal if budget else None):
        return Verification.not_run(reason)
    progress("building the pybind11 module" if pybind else "loading the bundle")
    seconds = budget.runaway_seconds if budget else CALL_SECONDS
    bundle = runtime.load(folder, pybind=pybind, call_seconds=seconds)
    runner = "the bundle's own pybind11 module" if pybind else "the pybind11 extension"
    verifier = partial(_Verifier, bundle, subject, budget, progress, making)
    try:
        guide = _guide(subject, making, progress)
        verification = verifier(guide).verify(inputs, runner)
        if guide and making and verification.status == "failed" and _is_foreign(manifest, making):
            unguided = verifier(None).verify(inputs, runner)
            if unguided.status != "failed":
                verification = unguided.noting(_FOREIGN)
        if budget and bundle._emulator:
            return budget.completed(verification, bundle._emulator, manifest)
        return verification
    except FaultError as fault:
        return Verification(status="failed", reason=str(fault))
    except Refused as refusal:
        return Verification.not_run(f"ONNX Runtime can't load the model to compare with: {refusal}")
    except NoProbe as error:
        return Verification.not_run(f"no bundle that shows its quantized tensors runs: {error}")


def _guide(subject: Subject, making: Making | None, progress: Progress) -> Guide | None:
    if not find_points(subject.network):
        return None
    progress("preparing to compare the quantized layers")
    return Guide(subject, making.rebuild if making else None)


def _is_foreign(manifest: Manifest, making: Making) -> bool:
    """Whether another version or another compiler made the bundle's object."""
    file = f"{manifest.name}.o"
    with suppress(GlowbridgeError):
        fresh = making.rebuild(making.subject().network)
        return checksum(fresh[file]) != manifest.checksums[file]
    return False


class _Verifier:
    def __init__(
        self,
        bundle: runtime.Bundle,
        subject: Subject,
        budget: EmulatedBudget | None,
        progress: Progress,
        making: Making | None,
        guide: Guide | None,
    ) -> None:
        self._making = making
        self._guide = guide
        self._budget = budget
        self._bundle = bundle
        self._subject = subject
        self._progress = progress
        self._noise = Noise(subject)
        self._variety = Variety()
        self._notes: list[str | None] = []
        progress("loading the reference")
        self._original = references.original(subject)
        self._stepping = references.with_state(subject, self._original)
        if guide:
            self._original = guide.leading(self._original)
            self._stepping = guide.leading(self._stepping) if subject.lifted else self._original

    def verify(self, inputs: Arrays | None, runner: str) -> Verification:
        self._notes += [self._original.note, self._stepping.note]
        checks = []
        for check in self._checks(inputs):
            checks.append(check)
            if check.failure:
                break
        last = checks[-1]
        failure = last.failure and f"{last.name}, against {last.reference}: {last.failure}"
        doubt = next(filter(None, map(_doubt, checks)), None)
        fault = self._trace(last, self._making) if self._making else None
        return Verification(
            status="failed" if failure else "unverified" if doubt else "passed",
            reason=failure or doubt,
            fault=fault,
            runner=runner,
            quantized=self._guide.findings() if self._guide and not failure else None,
            checks=tuple(checks),
            warnings=() if failure else tuple(self._variety.warnings()),
            notes=tuple(dict.fromkeys(filter(None, self._notes))),
        )

    def _trace(self, check: Check, making: Making) -> Fault | None:
        if check.evidence is None:
            return None
        self._progress("looking for the first layer that differs")
        exposed = check.reference != self._original.description
        reference = self._stepping if exposed else self._original
        try:
            shipped = self._bundle.run(check.evidence.arrays)
            if self._guide:
                return trace_quantized(shipped, self._guide, reference, making, check.evidence)
            tracer = Tracer(shipped, self._subject, making, check.evidence)
            return tracer.trace(reference, with_state=exposed)
        except (Refused, GlowbridgeError) as error:
            self._notes.append(f"the failure could not be traced to a layer: {error}")
            return None

    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        bundle, subject, noise = self._bundle, self._subject, self._noise
        network = subject.network
        if inputs is not None:
            bundle.run(inputs)  # Arrays that don't fit are the user's mistake, not the bundle's.
            typed = {k: np.asarray(array, subject.inputs[k][0]) for k, array in inputs.items()}
            reference = self._stepping if subject.lifted & typed.keys() else self._original
            given = [Sample(_GIVEN, typed)]
            yield check_calls(_GIVEN, bundle, reference, given, noise, self._variety)

        count = self._calls(PATTERN_COUNT, max(_CALLS, Sampler(subject).calls_to_cover_tables))
        runs = self._runs(count)
        if count < _CALLS and not self._budget and not runs.failure and _doubt(runs):
            runs = self._runs(_CALLS)  # Few may suit a model that takes settings beside its data.
        yield runs
        if not network.states:
            return

        count = self._calls(PATTERN_COUNT, _CALLS)
        samples = Sampler(subject, with_state=True, seed=1).calls(count)
        samples = self._counting("state", samples, count)
        yield check_calls("runs from random states", bundle, self._stepping, samples, noise)

        count = self._calls(2 * PATTERN_COUNT, _STEPS)
        stream = list(Sampler(subject, seed=2).steps(count))
        stepped = self._steps(stream)
        if not stepped.failure and _doubt(stepped):
            # One logarithm of a negative number spoils the state for good.
            stream = [sample.without_signs() for sample in stream]
            stepped = self._steps(stream)
        yield stepped
        if (run_sequence := subject.source.run_sequence) and (room := bundle.manifest.capacity):
            self._progress("verifying against one long run")
            stream = list(Sampler(subject, seed=3).samples(min(self._calls(_CALLS, room), room)))
            yield check_decoding(bundle, run_sequence, self._stepping, stream, noise)
        if steps := bundle.manifest.steps:
            count = self._calls(PATTERN_COUNT, _CUT_SAMPLES)
            samples = self._counting("short step", Sampler(subject, seed=3).calls(count), count)
            yield check_short_steps(bundle, steps, self._stepping, samples, noise)
        if subject.lifted and network.streamable:
            self._progress("verifying against one long run")
            if check := self._long_run(stream):
                yield check

    def _runs(self, count: int) -> Check:
        name = "runs after reset" if self._subject.network.states else "runs"
        drawn = self._with_example(Sampler(self._subject).calls(count))
        samples = self._counting("input", drawn, count)
        return check_calls(name, self._bundle, self._original, samples, self._noise, self._variety)

    def _steps(self, stream: list[Sample]) -> Check:
        samples = self._counting("step", stream, len(stream))
        return check_steps(self._bundle, self._stepping, samples, self._noise)

    def _long_run(self, stream: list[Sample]) -> Check | None:
        def against(reference: references.Reference) -> Check:
            return check_long_run(self._bundle, reference, self._stepping, stream, self._noise)

        cause = "it is fixed to the length of one step"
        try:
            if not self._guide:
                return against(self._original)
            cause = "a quantized model is compared layer by layer, at the compiled length"
        except Swamped:
            cause = "rounding noise swamps its result"
        except Refused:
            with suppress(Refused, Swamped):
                check = against(references.of_any_length(self._subject))
                if not check.failure:
                    return check
                # Its layers may count on the declared length, so this is no fault of the bundle.
                cause += ", and computes something else when given more"
        self._notes.append(f"the steps are not compared with one long run of the original: {cause}")
        return None

    def _calls(self, least: int, most: int) -> int:
        if self._budget:
            return self._budget.calls(most, runs=2 if self._guide and self._guide.is_probed else 1)
        runs = _GUIDED_WORK if self._guide else 1
        return calls_within_budget(self._subject.network, least, most, runs)

    def _with_example(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        layouts = self._subject.inputs
        examples = self._subject.to_bundle_layout(self._subject.source.examples)
        fitting = {k: v for k, v in examples.items() if layouts.get(k) == (v.dtype, v.shape)}
        if fitting and fitting.keys() >= layouts.keys() - self._subject.resets.keys():
            yield Sample("the example inputs", fitting)
        yield from samples

    def _counting(self, what: str, samples: Iterable[Sample], count: int) -> Iterator[Sample]:
        for number, sample in enumerate(samples, 1):
            self._progress(f"verifying {what} {min(number, count)}/{count}")
            yield sample


def _doubt(check: Check) -> str | None:
    """Why a check that didn't fail has not proved anything either."""
    if check.refusal and not any(output.is_proved for output in check.outputs) and check.calls < 2:
        return f"{check.name}: {check.reference} took none of the inputs: {check.refusal}"
    proved = {output.name for output in check.outputs if output.is_proved}
    remedy = (
        "look for NaN and huge values in them"
        if check.name == _GIVEN
        else "if an input is a setting, fix it with --const"
    )
    for output in check.outputs:
        if output.name not in proved:
            return (
                f"{check.name}: on every input, the reference's output {output.name!r} is not "
                f"finite or is lost in its own rounding noise; {remedy}"
            )
    return None


def _interface_difference(manifest: Manifest, subject: Subject) -> str | None:
    def of_bundle(tensors: Iterable[Tensor]) -> dict[str, Layout]:
        return {tensor.name: (np.dtype(tensor.dtype), tensor.shape) for tensor in tensors}

    def spell(layout: Layout | None) -> str:
        return f"{layout[0]} {spell_dims(layout[1])}" if layout else "absent"

    for role, built, modelled in (
        ("input", of_bundle(manifest.inputs), subject.inputs),
        ("output", of_bundle(manifest.outputs), subject.outputs),
    ):
        for name in {**built, **modelled}:
            if built.get(name) != modelled.get(name):
                return (
                    f"{role} {name!r} is {spell(built.get(name))} in the bundle "
                    f"and {spell(modelled.get(name))} in the model"
                )
    return None

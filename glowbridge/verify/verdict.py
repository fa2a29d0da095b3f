"""Verifies a bundle, and asks again in other ways before it blames the bundle."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from glowbridge import runtime
from glowbridge.bundle.folder import checksum, read_manifest, write_files
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import GlowbridgeError
from glowbridge.core.progress import Progress, silent
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import Refused
from glowbridge.runtime.emulators import CALL_SECONDS
from glowbridge.runtime.runner import FaultError
from glowbridge.verify import references, shipped
from glowbridge.verify.compare import TOLERANCE, scaled_error
from glowbridge.verify.cuts import with_cut_checked
from glowbridge.verify.doubts import WAY_OUT, took_no_input
from glowbridge.verify.edits import Altered
from glowbridge.verify.emulated import EmulatedBudget
from glowbridge.verify.engines import JUDGE, RUNTIME
from glowbridge.verify.faults import BuildRecipe
from glowbridge.verify.judge import Undecided
from glowbridge.verify.quantized import Guide, NoProbe, find_points
from glowbridge.verify.report import Check, Verification
from glowbridge.verify.verifier import Verifier

_FOREIGN = (
    "other tools or flags made this object, and it rounds otherwise than a fresh build, so only "
    "its outputs are compared; compile it again to have each quantized layer checked"
)


def verify_bundle(
    folder: Path,
    loaded: LoadedModel,
    inputs: Arrays | None = None,
    *,
    pybind: bool = False,
    recipe: BuildRecipe | None = None,
    progress: Progress = silent,
    ships: bool = True,
) -> Verification:
    """Compare the bundle in `folder` with `subject`, on seeded inputs and on `inputs`.

    Given `making`, a failure is traced to its stage and layer. A bundle that never `ships` is built
    only to check a network, so its files for programs are left alone.
    """
    manifest = read_manifest(folder)
    difference = shipped.manifest_difference(manifest, loaded)
    if ships and not difference:
        progress("checking the headers and the weights")
        difference = shipped.weights_difference(folder, manifest)
        difference = difference or shipped.headers_difference(folder, manifest)
    if difference:
        return Verification.failed(difference)
    budget = EmulatedBudget.of(manifest, loaded.network)
    if reason := runtime.why_not_runnable(manifest) or (budget.refusal if budget else None):
        return _on_this_machine(reason, loaded, inputs, recipe and recipe.for_host, progress)
    progress("building the pybind11 module" if pybind else "loading the bundle")
    seconds = budget.runaway_seconds if budget else CALL_SECONDS
    bundle = runtime.load(folder, pybind=pybind, call_seconds=seconds)
    runner = "the bundle's own pybind11 module" if pybind else "the pybind11 extension"
    try:
        verification = _Trial(bundle, budget, inputs, runner, recipe, progress).verdict(loaded)
        if verification.status == "failed":
            return verification
        if difference := shipped.glow_interface_difference(bundle, loaded, seconds):
            return Verification.failed(difference)
        verification = with_cut_checked(verification, loaded)
        if budget and bundle._emulator:
            return budget.completed(verification, bundle._emulator, manifest)
        return verification
    except (FaultError, Altered) as fault:
        return Verification.failed(str(fault))
    except (Refused, Undecided) as cause:
        return Verification.failed(f"the reference can't be run: {cause}. {WAY_OUT}")
    except NoProbe as cause:
        reason = f"no bundle that shows its quantized tensors could be built: {cause}"
        return Verification.failed(f"{reason}. {WAY_OUT}")


def _on_this_machine(
    reason: str,
    loaded: LoadedModel,
    inputs: Arrays | None,
    recipe: BuildRecipe | None,
    progress: Progress,
) -> Verification:
    """A bundle that can't run here stays unverified, but all up to its own code can be checked."""
    if recipe is None:
        return Verification.not_run(reason)
    progress("building the same network for this machine")
    with TemporaryDirectory(prefix="glowbridge-") as scratch:
        try:
            write_files(recipe.rebuild(recipe.loaded().network), Path(scratch))
        except GlowbridgeError as error:
            note = f"the network could not be built for this machine either: {error}"
            return Verification.not_run(reason).noting(note)
        found = verify_bundle(
            Path(scratch), loaded, inputs, recipe=recipe, progress=progress, ships=False
        )
    label = "built for this machine"
    checks = tuple(c.model_copy(update={"name": f"{label}: {c.name}"}) for c in found.checks)
    if found.status == "failed":
        return found.model_copy(update={"checks": checks, "reason": f"{label}: {found.reason}"})
    reason = f"{reason}. The same network, {label}, passed"
    return found.model_copy(update={"checks": checks, "status": "unverified", "reason": reason})


@dataclass(frozen=True)
class _Round:
    verifier: Verifier
    result: Verification

    @property
    def last(self) -> Check:
        return self.result.checks[-1]

    def noting(self, note: str) -> "_Round":
        return replace(self, result=self.result.noting(note))


@dataclass(frozen=True)
class _Trial:
    """Each further round repeats all the checks, so the bundle must agree with one reference."""

    bundle: runtime.Bundle
    budget: EmulatedBudget | None
    inputs: Arrays | None
    runner: str
    recipe: BuildRecipe | None
    progress: Progress

    def verdict(self, loaded: LoadedModel) -> Verification:
        found = self._round(loaded)
        if found.result.status == "failed" and RUNTIME in found.last.reference:
            if found.last.failure:
                found = self._second_opinion(found)
            elif took_no_input(found.last):
                found = self._without_runtime(found)
        if not found.last.failure or self.recipe is None:
            return found.result
        judged, guide = found.verifier.loaded, found.verifier.guide
        if guide and self._is_foreign(self.recipe):
            unguided = Verifier(self.bundle, judged, self.budget, self.progress, None)
            if (result := unguided.verify(self.inputs, self.runner)).status == "passed":
                return result.noting(_FOREIGN)
        return found.verifier.traced(found.result, self.recipe.beside(loaded, judged))

    def _round(self, loaded: LoadedModel, before: _Round | None = None) -> _Round:
        guide = None
        if find_points(loaded.network):
            self.progress("preparing to compare the quantized layers")
            probe = before.verifier.guide.probe if before and before.verifier.guide else None
            guide = Guide(loaded, self.recipe.rebuild if self.recipe else None, probe)
        verifier = Verifier(self.bundle, loaded, self.budget, self.progress, guide)
        return _Round(verifier, verifier.verify(self.inputs, self.runner))

    def _second_opinion(self, first: _Round) -> _Round:
        self.progress(f"asking {JUDGE} for a second opinion")
        loaded = replace(first.verifier.loaded, engine="second opinion")
        try:
            if _judges_agree(first, loaded):
                return first.noting(f"on that call, {JUDGE} agrees with {RUNTIME}")
            second = self._round(loaded, first)
        except (Refused, Undecided) as cause:
            return first.noting(f"there is no second opinion: {cause}")
        if second.result.status == "passed":
            result = second.result.model_copy(update={"reference_at_fault": True})
            return replace(second, result=result).noting(
                f"the reference was at fault: the bundle agrees with {JUDGE}, which computes each "
                f"layer in float64, and both differ from {RUNTIME} ({first.result.reason})"
            )
        calls, calls_before = (sum(c.calls for c in r.result.checks) for r in (second, first))
        if second.last.failure and calls > calls_before:
            return second.noting(f"{RUNTIME} is at fault on an earlier call, so {JUDGE} is used")
        return first.noting(f"the bundle does not pass against {JUDGE} either")

    def _without_runtime(self, first: _Round) -> _Round:
        """ONNX Runtime loads some models that it then can't run."""
        with suppress(Refused):
            second = self._round(replace(first.verifier.loaded, engine="judge"), first)
            if not took_no_input(second.last):
                cause = f"{RUNTIME} took none of the inputs ({first.last.refusal})"
                return second.noting(f"{cause}, so {JUDGE} runs the model")
        return first.noting(f"{JUDGE} took none of them either")

    def _is_foreign(self, recipe: BuildRecipe) -> bool:
        """Whether another version or another compiler made the bundle's object."""
        manifest = self.bundle.manifest
        file = f"{manifest.name}.o"
        with suppress(GlowbridgeError):
            fresh = recipe.rebuild(recipe.loaded().network)
            return checksum(fresh[file]) != manifest.checksums.get(file)
        return False


def _judges_agree(first: _Round, judged: LoadedModel) -> bool:
    """On the call that failed. This spares a wrong bundle a whole second round."""
    evidence, verifier = first.last.evidence, first.verifier
    if evidence is None or verifier.guide:
        return False
    with_state = verifier.used_state(first.last)
    open_model = references.open_with_state if with_state else references.open_closest
    one, other = (open_model(s).run(s, evidence.arrays) for s in (verifier.loaded, judged))
    return all(scaled_error(other[name], one[name]) <= TOLERANCE / 100 for name in one)

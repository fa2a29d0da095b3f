"""Traces a failed call to the stage that brought the error in, and to the first layer that has it.

The call is repeated on each version of the model, from the reference to the bundle. The first two
neighbours that disagree are then compared layer by layer.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import GlowbridgeError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.graph.serialization import to_onnx
from glowbridge.verify.comparison.tolerance import TOLERANCE, scaled_error
from glowbridge.verify.localization import probes
from glowbridge.verify.localization.bisection import Bisection, BisectionStopped, Compare, layers_of
from glowbridge.verify.localization.torch_modules import module_results
from glowbridge.verify.references.loading import (
    Reference,
    ReferenceSession,
    open_closest,
    open_with_state,
)
from glowbridge.verify.report import FailedCall, Fault, Stage

_STAGE_FRACTION = 0.25  # of the whole error; one of the four stages has at least this much
_SMALLEST_ERROR = TOLERANCE / 10  # later layers may magnify it
_NOISE_MARGIN = 8
_SECONDS = 120  # after which no further bundle is built

STATE_FAULT = Fault(
    stage="loader",
    note="given the right state the call is right, so resetting or carrying it is wrong",
)
STALE_OBJECT_NOTE = "the shipped object differs from a fresh build, so other tools or flags made it"
VANISHING_FAULT_NOTE = (
    "the fault vanishes when inner tensors are made outputs, which points to how layers are fused "
    "or share memory"
)

_Probe = Callable[[Sequence[str]], Arrays]


@dataclass(frozen=True)
class BuildRecipe:
    """How the bundle under test was made."""

    loaded: Callable[[], LoadedModel]  # not the reference's after `verify --model`
    rebuild: probes.Rebuild
    for_host: "BuildRecipe | None" = None  # the nearest build that this machine runs

    def for_engine_of(self, given: LoadedModel, reference_model: LoadedModel) -> "BuildRecipe":
        """For tracing against `reference_model`, which is `given` with another engine."""

        def loaded() -> LoadedModel:
            own = self.loaded()
            return reference_model if own is given else replace(own, engine=reference_model.engine)

        return replace(self, loaded=loaded)


class Localizer:
    def __init__(
        self, shipped: Arrays, loaded: LoadedModel, recipe: BuildRecipe, failed_call: FailedCall
    ) -> None:
        self._loaded, self._own, self._rebuild = loaded, recipe.loaded(), recipe.rebuild
        self._failed_call, self._arrays = failed_call, failed_call.arrays
        self._shipped = shipped
        self._deadline = time.monotonic() + _SECONDS

    def localize(self, reference: Reference, *, with_state: bool) -> Fault:
        """`with_state` says that the reference is one that had lifted state exposed."""
        loaded, own, arrays = self._loaded, self._own, self._arrays
        expected = reference.run(arrays)
        whole = self._gap(self._shipped, expected)
        if whole <= (TOLERANCE if expected[self._failed_call.output].dtype.kind == "f" else 0):
            return STATE_FAULT
        self._least = _STAGE_FRACTION * whole

        open_model = open_with_state if with_state else open_closest
        given = open_model(loaded)
        exported = given.run(loaded, arrays)
        if self._differ(exported, expected):
            return self._in_export(reference, given, self._start(given, exported, expected))
        kept = given if own is loaded else open_model(own)
        unnormalized = kept.run(own, arrays)
        if self._differ(unnormalized, exported):
            return self._in_model(given, kept, self._start(given, unnormalized, exported))
        normalized = probes.run_normalized(own, (), arrays)
        if self._differ(normalized, unnormalized):
            return self._in_normalize(kept, self._start(kept, normalized, unnormalized))
        return self._in_back_end(self._start(None, self._shipped, normalized))

    def _in_export(
        self, reference: Reference, export: ReferenceSession, bisection: Bisection
    ) -> Fault:
        results = module_results(bisection.layers, partial(reference.run, self._arrays))

        def compare(names: Sequence[str]) -> dict[str, float]:
            actual = self._probe_of(self._loaded, export)(names)
            # A module may run many times, or return many tensors.
            errors = {
                name: min(scaled_error(actual[name], array) for array in alike)
                for name in names
                if (alike := [a for a in results[name] if a.shape == actual[name].shape])
            }
            return self._beyond_rounding(errors)

        return self._narrow("export", bisection, compare, results)

    def _in_model(
        self, given: ReferenceSession, kept: ReferenceSession, bisection: Bisection
    ) -> Fault:
        probe, own_probe = self._probe_of(self._loaded, given), self._probe_of(self._own, kept)
        shared = layers_of(self._graph_of(kept))
        return self._narrow("model", bisection, partial(self._compare, own_probe, probe), shared)

    def _in_normalize(self, kept: ReferenceSession, bisection: Bisection) -> Fault:
        compare = partial(self._compare, self._run_normalized, self._probe_of(self._own, kept))
        return self._narrow(
            "normalize", bisection, compare, probes.inner_tensors(self._own.network)
        )

    def _in_back_end(self, bisection: Bisection) -> Fault:
        network = self._own.network
        build = partial(probes.run_rebuilt, self._rebuild, network, arrays=self._arrays)
        right = self._run_normalized(())
        try:
            fresh = build(())
        except GlowbridgeError as error:
            return Fault(stage="back end", note=f"no bundle could be built to probe: {error}")
        if not self._differ(fresh, right):
            return Fault(stage="back end", note=f"{STALE_OBJECT_NOTE}; the fresh one is right")

        def probe(names: Sequence[str]) -> Arrays:
            if time.monotonic() > self._deadline:
                raise BisectionStopped(f"the search was stopped after {_SECONDS} seconds")
            outputs = build(names)
            if not self._differ(outputs, right):
                raise BisectionStopped(VANISHING_FAULT_NOTE)
            return outputs

        compare = partial(self._compare, probe, self._run_normalized)
        fault = self._narrow("back end", bisection, compare, probes.inner_tensors(network))
        if self._differ(fresh, self._shipped):
            note = "; ".join(
                filter(None, (f"{STALE_OBJECT_NOTE}; the layer is the fresh one's", fault.note))
            )
            return fault.model_copy(update={"note": note})
        return fault

    def _narrow(
        self, stage: Stage, bisection: Bisection, compare: Compare, comparable: Collection[str]
    ) -> Fault:
        note = None
        try:
            bisection.narrow(compare, comparable, probes.probes_at_once(self._own.network))
        except BisectionStopped as reason:
            note = str(reason)
        except (RunError, GlowbridgeError) as error:
            note = f"inner tensors could not be compared: {error}"
        layer = bisection.layers.get(bisection.tensor)
        unchecked = (bisection.layers[name].name for name in bisection.suspects())
        return Fault(
            stage=stage,
            layer=layer.name if layer else None,
            operator=layer.operator if layer else None,
            tensor=bisection.tensor,
            error=bisection.error if math.isfinite(bisection.error) else None,
            unchecked=tuple(dict.fromkeys(unchecked)),
            note=note,
        )

    def _start(self, opened: ReferenceSession | None, actual: Arrays, wanted: Arrays) -> Bisection:
        name = self._failed_call.output
        error = scaled_error(actual[name], wanted[name])
        return Bisection(layers_of(self._graph_of(opened)), name, error)

    def _graph_of(self, opened: ReferenceSession | None) -> onnx.ModelProto:
        return (opened and opened.model) or to_onnx(self._own.network)

    def _probe_of(self, loaded: LoadedModel, opened: ReferenceSession) -> _Probe:
        if opened.model is None:
            return partial(probes.run_normalized, loaded, arrays=self._arrays)
        return partial(probes.run_given, loaded, opened, arrays=self._arrays)

    def _run_normalized(self, names: Sequence[str]) -> Arrays:
        return probes.run_normalized(self._own, names, self._arrays)

    def _compare(self, later: _Probe, earlier: _Probe, names: Sequence[str]) -> dict[str, float]:
        actual, wanted = later(names), earlier(names)
        return self._beyond_rounding(
            {
                name: scaled_error(actual[name], wanted[name])
                for name in names
                # A sequence comes as a list, and a helper's name may be that of another tensor.
                if getattr(actual.get(name), "shape", -1) == getattr(wanted.get(name), "shape", -2)
            }
        )

    def _beyond_rounding(self, errors: dict[str, float]) -> dict[str, float]:
        large = [name for name, error in errors.items() if error > _SMALLEST_ERROR]
        noise = probes.rounding_noise(self._own, large, self._arrays) if large else {}
        real = {name for name in large if errors[name] > _NOISE_MARGIN * noise.get(name, 0)}
        return {name: error if name in real else 0 for name, error in errors.items()}

    def _differ(self, actual: Arrays, wanted: Arrays) -> bool:
        return self._gap(actual, wanted) >= self._least

    def _gap(self, actual: Arrays, wanted: Arrays) -> float:
        return scaled_error(self._failed_call.seen(actual), self._failed_call.seen(wanted))

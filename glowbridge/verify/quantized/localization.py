"""Traces a failed call of a quantized model to its stage and layer."""

from dataclasses import replace

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.graph.network import Network
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.values import name_of
from glowbridge.verify.comparison.tolerance import TOLERANCE, scaled_error
from glowbridge.verify.localization import probes
from glowbridge.verify.localization.localizer import (
    STALE_OBJECT_NOTE,
    STATE_FAULT,
    VANISHING_FAULT_NOTE,
    BuildRecipe,
    Localizer,
)
from glowbridge.verify.quantized.layerwise import LayerwiseChecker
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import FailedCall, Fault, Stage


def localize_quantized(
    shipped: Arrays,
    layerwise: LayerwiseChecker,
    reference: Reference,
    recipe: BuildRecipe,
    failed_call: FailedCall,
) -> Fault:
    localizer = _QuantizedLocalizer(layerwise, recipe, failed_call)
    if failed_call.fault:
        return localizer.from_quantized_tensor(failed_call.fault)
    return localizer.from_output(shipped, reference.run(failed_call.arrays))


class _QuantizedLocalizer:
    def __init__(
        self, layerwise: LayerwiseChecker, recipe: BuildRecipe, failed_call: FailedCall
    ) -> None:
        self._layerwise, self._recipe, self._failed_call = layerwise, recipe, failed_call
        self._ours, _ = layerwise.integers(failed_call.arrays)
        self._feeds = layerwise.injected_inputs(failed_call.arrays, self._ours)
        self._normalized = layerwise.normalized.run(self._feeds)

    def from_quantized_tensor(self, fault: Fault) -> Fault:
        """The cause may lie before it: in a point that wasn't shown, or in a float layer."""
        layerwise, name = self._layerwise, self._failed_call.output
        if fault.stage != "back end":
            return fault
        if name in layerwise.integer_reference.exact_names:
            probed = self._build(layerwise.loaded.network, [*layerwise.quantized])
            return self._first_wrong_tensor(probed, "back end") or fault
        fresh = probes.run_rebuilt(
            self._recipe.rebuild, layerwise.cut_model.network, (), self._feeds
        )
        for real in map(name_of, layerwise.quantized[name].float_operands):
            is_float = real in fresh and real not in layerwise.quantized
            if is_float and scaled_error(fresh[real], self._normalized[real]) > TOLERANCE:
                return self._in_float_layers(fresh, FailedCall(self._feeds, real, logits=False))
        return fault

    def from_output(self, shipped: Arrays, expected: Arrays) -> Fault:
        layerwise, name, own = self._layerwise, self._failed_call.output, self._recipe.loaded()

        def in_output(stage: Stage, note: str | None = None) -> Fault:
            fault = layerwise.fault(name, stage, shipped[name], expected[name])
            return fault.model_copy(update={"note": note})

        if self._agree(shipped, expected):
            return STATE_FAULT
        if name not in self._ours and self._agree(shipped, self._normalized):
            return in_output("normalize", "the error may start in a float layer before it")
        stage: Stage = "back end" if own is layerwise.loaded else "model"
        probed = self._build(own.network, [*layerwise.quantized])
        if fault := self._first_wrong_tensor(probed, stage):
            return fault
        if self._agree(probed, expected):
            if self._agree(self._build(own.network, []), expected):
                return Fault(stage="back end", note=f"{STALE_OBJECT_NOTE}; the fresh one is right")
            return in_output("back end", VANISHING_FAULT_NOTE)
        if name in self._ours or stage == "model":
            return in_output(stage)
        return self._in_float_layers(shipped, replace(self._failed_call, arrays=self._feeds))

    def _first_wrong_tensor(self, probed: Arrays, stage: Stage) -> Fault | None:
        for name in filter(probed.__contains__, self._layerwise.quantized):
            if not np.array_equal(probed[name], self._ours[name]):
                return self._layerwise.fault(name, stage, probed[name], self._ours[name])
        return None

    def _in_float_layers(self, wrong: Arrays, failed_call: FailedCall) -> Fault:
        """With every point held, what is left is a float model, and is traced as one."""
        opened = self._layerwise.cut_model
        network = replace(opened.network, channels_last=frozenset(), repair=None)
        source = replace(opened.source, proto=to_onnx(network), run_original=None)
        loaded = replace(opened, source=source, network=network)
        localizer = Localizer(
            wrong, loaded, BuildRecipe(lambda: loaded, self._recipe.rebuild), failed_call
        )
        return localizer.localize(self._layerwise.normalized, with_state=False)

    def _build(self, network: Network, names: list[str]) -> Arrays:
        return probes.run_rebuilt(self._recipe.rebuild, network, names, self._failed_call.arrays)

    def _agree(self, actual: Arrays, wanted: Arrays) -> bool:
        failed_call = self._failed_call
        is_exact = failed_call.output in self._ours or wanted[failed_call.output].dtype.kind != "f"
        error = scaled_error(failed_call.seen(actual), failed_call.seen(wanted))
        return error <= (0 if is_exact else TOLERANCE)

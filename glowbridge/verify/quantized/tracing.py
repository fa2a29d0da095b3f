"""Traces a failed call of a quantized model to its stage and layer."""

from dataclasses import replace

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.graph.network import Network
from glowbridge.graph.serializing import to_onnx
from glowbridge.graph.values import name_of
from glowbridge.verify import probes
from glowbridge.verify.compare import TOLERANCE, scaled_error
from glowbridge.verify.faults import STALE, STATE_FAULT, VANISHES, BuildRecipe, Tracer
from glowbridge.verify.quantized.guide import Guide
from glowbridge.verify.references import Reference
from glowbridge.verify.report import Evidence, Fault, Stage


def trace_quantized(
    shipped: Arrays, guide: Guide, reference: Reference, recipe: BuildRecipe, evidence: Evidence
) -> Fault:
    tracer = _Tracer(guide, recipe, evidence)
    if evidence.fault:
        return tracer.from_point(evidence.fault)
    return tracer.from_output(shipped, reference.run(evidence.arrays))


class _Tracer:
    def __init__(self, guide: Guide, recipe: BuildRecipe, evidence: Evidence) -> None:
        self._guide, self._recipe, self._evidence = guide, recipe, evidence
        self._ours, _ = guide.integers(evidence.arrays)
        self._feeds = guide.holding(evidence.arrays, self._ours)
        self._normalized = guide.normalized.run(self._feeds)

    def from_point(self, fault: Fault) -> Fault:
        """The cause may lie before it: in a point that wasn't shown, or in a float layer."""
        guide, name = self._guide, self._evidence.output
        if fault.stage != "back end":
            return fault
        if name in guide.statement.stated:
            probed = self._build(guide.loaded.network, [*guide.points])
            return self._first_wrong_point(probed, "back end") or fault
        fresh = probes.run_rebuilt(self._recipe.rebuild, guide.opened.network, (), self._feeds)
        for real in map(name_of, guide.points[name].reals):
            is_float = real in fresh and real not in guide.points
            if is_float and scaled_error(fresh[real], self._normalized[real]) > TOLERANCE:
                return self._in_float_layers(fresh, Evidence(self._feeds, real, logits=False))
        return fault

    def from_output(self, shipped: Arrays, expected: Arrays) -> Fault:
        guide, name, own = self._guide, self._evidence.output, self._recipe.loaded()

        def in_output(stage: Stage, note: str | None = None) -> Fault:
            fault = guide.fault(name, stage, shipped[name], expected[name])
            return fault.model_copy(update={"note": note})

        if self._agree(shipped, expected):
            return STATE_FAULT
        if name not in self._ours and self._agree(shipped, self._normalized):
            return in_output("normalize", "the error may start in a float layer before it")
        stage: Stage = "back end" if own is guide.loaded else "model"
        probed = self._build(own.network, [*guide.points])
        if fault := self._first_wrong_point(probed, stage):
            return fault
        if self._agree(probed, expected):
            if self._agree(self._build(own.network, []), expected):
                return Fault(stage="back end", note=f"{STALE}; the fresh one is right")
            return in_output("back end", VANISHES)
        if name in self._ours or stage == "model":
            return in_output(stage)
        return self._in_float_layers(shipped, replace(self._evidence, arrays=self._feeds))

    def _first_wrong_point(self, probed: Arrays, stage: Stage) -> Fault | None:
        for name in filter(probed.__contains__, self._guide.points):
            if not np.array_equal(probed[name], self._ours[name]):
                return self._guide.fault(name, stage, probed[name], self._ours[name])
        return None

    def _in_float_layers(self, wrong: Arrays, evidence: Evidence) -> Fault:
        """With every point held, what is left is a float model, and is traced as one."""
        opened = self._guide.opened
        network = replace(opened.network, channels_last=frozenset(), repair=None)
        source = replace(opened.source, proto=to_onnx(network), run_original=None)
        loaded = replace(opened, source=source, network=network)
        tracer = Tracer(wrong, loaded, BuildRecipe(lambda: loaded, self._recipe.rebuild), evidence)
        return tracer.trace(self._guide.normalized, with_state=False)

    def _build(self, network: Network, names: list[str]) -> Arrays:
        return probes.run_rebuilt(self._recipe.rebuild, network, names, self._evidence.arrays)

    def _agree(self, actual: Arrays, wanted: Arrays) -> bool:
        evidence = self._evidence
        is_exact = evidence.output in self._ours or wanted[evidence.output].dtype.kind != "f"
        error = scaled_error(evidence.seen(actual), evidence.seen(wanted))
        return error <= (0 if is_exact else TOLERANCE)

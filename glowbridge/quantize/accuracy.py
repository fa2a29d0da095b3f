"""Compares a quantized model's outputs with the float model's, and holds the accuracy report.

The command line prints the report, and `--json` gives its fields under `quantization`.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from glowbridge.core.arrays import Arrays
from glowbridge.core.strings import short_layer_name
from glowbridge.graph.network import Network
from glowbridge.graph.values import name_of
from glowbridge.quantize.execution import Run, open_model, run_samples
from glowbridge.quantize.limits import AccuracyLimits, decibels
from glowbridge.quantize.metrics import ErrorStats, Top1Stats

_MAX_LISTED_LAYERS = 8  # The JSON report lists them all.


class OutputAccuracy(BaseModel):
    """The report's row for one output."""

    name: str
    snr_db: float | None  # None if the outputs are identical
    top1_agreement: float | None  # None for an output that has no axis of classes
    not_finite: int  # how many values are NaN or infinite where the float model's are finite
    shortfall: str | None  # how it falls below the limits, if it does
    is_measured: bool = Field(exclude=True)  # False if the float model gave nothing finite

    @property
    def snr(self) -> str:
        if not self.is_measured:
            return "nothing finite to compare"
        if self.not_finite:
            return f"{self.not_finite:,} NaN or infinite"
        return "no noise" if self.snr_db is None else f"{self.snr_db} dB"

    @property
    def top1(self) -> str:
        return "-" if self.top1_agreement is None else f"{self.top1_agreement:.1%}"


class LayerLoss(BaseModel):
    """The report's row for one layer of the sensitivity ranking."""

    layer: str
    operator: str
    snr_db: float  # the outputs' SNR when only this layer is quantized


class Accuracy(BaseModel):
    """The report of what quantization costs."""

    mode: str
    measured_on: str  # what ran the quantized model
    samples: int
    sample_kind: str  # held-out, calibration, given or seeded
    calibration_samples: int
    outputs: list[OutputAccuracy]
    layers: list[LayerLoss]  # The most sensitive layer comes first.
    keep_float: list[str] = []  # After a shortfall, keeping these layers in float meets the limits.

    @property
    def heading(self) -> str:
        return (
            f"--quantize {self.mode}: {self.measured_on} against the float model, "
            f"on {self.samples:,} {self.sample_kind} sample{'s' * (self.samples != 1)}"
        )

    @property
    def worst(self) -> list[LayerLoss]:
        return self.layers[:_MAX_LISTED_LAYERS]

    @property
    def summary(self) -> str:
        lines = [f"output {x.name!r}: top-1 agreement {x.top1}, {x.snr}" for x in self.outputs]
        lines += [f"layer {short_layer_name(x.layer)!r} alone: {x.snr_db} dB" for x in self.worst]
        return "\n  ".join([self.heading, *lines])

    @property
    def warnings(self) -> list[str]:
        """The messages for outputs below the limits. They fail the build unless accepted."""
        found = [
            f"quantizing changes the output {output.name!r} too much: {output.shortfall}"
            for output in self.outputs
            if output.shortfall
        ]
        flags = " ".join(f"--keep-float {shlex.quote(layer)}" for layer in self.keep_float)
        advice = f"it is within the limits on these samples with: {flags}"
        return [*found, advice] if flags else found


def result_names(network: Network) -> list[str]:
    """Returns the names of the outputs that aren't state, or of all if each one is state."""
    names = [*dict.fromkeys(map(name_of, network.model.graph.outputs))]
    carried = {state.output for state in network.states}
    return [name for name in names if name not in carried] or names


@dataclass
class Comparison:
    """The statistics of one output over all the samples."""

    name: str
    top1: Top1Stats
    errors: ErrorStats = field(default_factory=ErrorStats)

    def check(self, limits: AccuracyLimits) -> OutputAccuracy:
        """Checks the statistics against the limits, and returns the report's row."""
        top1, ratio = self.top1, self.errors.noise_to_signal
        return OutputAccuracy(
            name=self.name,
            snr_db=decibels(ratio) if ratio else None,
            top1_agreement=round(1 - top1.changed / top1.count, 4) if top1.count else None,
            not_finite=self.errors.not_finite,
            shortfall=limits.shortfall(self.errors, top1),
            is_measured=bool(self.errors.count),
        )


def compare_outputs(network: Network, run: Run, samples: Sequence[Arrays]) -> list[Comparison]:
    """Compares `run` with the float `network`. Each carries its own state, so any drift shows."""
    found = [Comparison(x, Top1Stats(network.stream_axes.get(x))) for x in result_names(network)]
    streams = run_samples(network, run, samples), run_samples(network, open_model(network), samples)
    for (_, actual), (_, expected) in zip(*streams, strict=True):
        for output in found:
            output.errors.add(actual[output.name], expected[output.name])
            output.top1.add(actual[output.name], expected[output.name])
    return found

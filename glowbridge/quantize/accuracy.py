"""How far a quantized model's outputs lie from the float model's."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from glowbridge.core.arrays import Arrays
from glowbridge.graph.network import Network
from glowbridge.graph.values import name_of
from glowbridge.quantize.execution import Run, open_model, run_samples
from glowbridge.quantize.limits import AccuracyLimits, decibels
from glowbridge.quantize.metrics import ErrorStats, Top1Stats

_MAX_LISTED_LAYERS = 8  # in a report that isn't JSON


class OutputAccuracy(BaseModel):
    name: str
    snr_db: float | None  # None where there is no difference
    top1_agreement: float | None  # None for an output that has no axis of classes
    not_finite: int  # values, where the float model's are finite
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
    layer: str
    operator: str
    snr_db: float  # of the outputs, with this layer alone quantized


class Accuracy(BaseModel):
    mode: str
    measured_on: str  # what ran the quantized model
    samples: int
    sample_kind: str  # held-out, calibration, given or seeded
    calibration_samples: int
    outputs: list[OutputAccuracy]
    layers: list[LayerLoss]  # the one that loses most comes first
    keep_float: list[str] = []  # after a shortfall, the layers that were found to mend it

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
        lines += [f"layer {x.layer!r} alone: {x.snr_db} dB" for x in self.worst]
        return "\n  ".join([self.heading, *lines])

    @property
    def warnings(self) -> list[str]:
        """Unless the user accepts them, these fail the build."""
        found = [
            f"quantizing changes the output {output.name!r} too much: {output.shortfall}"
            for output in self.outputs
            if output.shortfall
        ]
        flags = " ".join(f"--keep-float {shlex.quote(layer)}" for layer in self.keep_float)
        return (
            [*found, f"it is within the limits on these samples with: {flags}"] if flags else found
        )


def result_names(network: Network) -> list[str]:
    """The outputs other than state, if there are any."""
    names = [*dict.fromkeys(map(name_of, network.model.graph.outputs))]
    carried = {state.output for state in network.states}
    return [name for name in names if name not in carried] or names


@dataclass
class Comparison:
    """Of one output, over all the samples."""

    name: str
    top1: Top1Stats
    errors: ErrorStats = field(default_factory=ErrorStats)

    def check(self, limits: AccuracyLimits) -> OutputAccuracy:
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
    """Compare `run` with the float `network`. Each carries its own state, so any drift shows."""
    found = [Comparison(x, Top1Stats(network.stream_axes.get(x))) for x in result_names(network)]
    streams = run_samples(network, run, samples), run_samples(network, open_model(network), samples)
    for (_, actual), (_, expected) in zip(*streams, strict=True):
        for output in found:
            output.errors.add(actual[output.name], expected[output.name])
            output.top1.add(actual[output.name], expected[output.name])
    return found

"""Compares a quantized model's outputs with the float model's, and holds the accuracy report.

The command line prints the report, and `--json` gives its fields under `quantization`.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from glowbridge.core.strings import counted, listing, short_layer_name
from glowbridge.graph.network import Network
from glowbridge.quantize.execution import Run, open_model, result_names, run_samples
from glowbridge.quantize.language_models import LanguageModel, PerplexityStats
from glowbridge.quantize.limits import AccuracyLimits, decibels
from glowbridge.quantize.metrics import ErrorStats, Top1Stats
from glowbridge.quantize.samples import Samples

_MAX_LISTED_LAYERS = 8  # The JSON report lists them all.
_FEWEST_TOKENS = 24
_MADE_UP_SAMPLES = {
    "seeded": "random inputs of several scales",
    "generated": "text that the float model wrote",
}


class Perplexity(BaseModel):
    """A causal model's perplexity, before and after quantizing."""

    original: float
    quantized: float
    tokens: int

    def __str__(self) -> str:
        return (
            f"perplexity {self.quantized:,.2f} against {self.original:,.2f} in float "
            f"({self.quantized / self.original - 1:+.1%}), on {counted(self.tokens, 'token')}"
        )


class OutputAccuracy(BaseModel):
    """The report's row for one output."""

    name: str
    snr_db: float | None  # None if the outputs are identical
    top1_agreement: float | None  # None for an output that has no axis of classes
    not_finite: int  # how many values are NaN or infinite where the float model's are finite
    perplexity: Perplexity | None = None  # only for a causal model's scores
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

    @property
    def figures(self) -> str:
        top1 = "" if self.top1_agreement is None else f"top-1 agreement {self.top1}, "
        return top1 + (f"signal-to-noise {self.snr}" if self.snr.endswith("dB") else self.snr)


class LayerLoss(BaseModel):
    """The report's row for one layer of the sensitivity ranking."""

    layer: str
    operator: str
    snr_db: float  # the outputs' SNR when only this layer is quantized


class Fallback(BaseModel):
    """A layer whose weights are wider than `--weight-bits` asks."""

    layer: str
    bits: int
    reason: str


class WiderLayer(BaseModel):
    """A layer that `--quantize int8` keeps wider for the sake of accuracy."""

    layer: str
    bits: int  # 16 for its activations, or 32 if it stays in float


class Accuracy(BaseModel):
    """The report of what quantization costs."""

    mode: str
    measured_on: str  # what ran the quantized model
    samples: int
    sample_kind: str  # held-out, calibration, given, seeded or generated
    calibration_samples: int
    outputs: list[OutputAccuracy]
    layers: list[LayerLoss]  # The most sensitive layer comes first.
    keep_float: list[str] = []  # After a shortfall, keeping these layers in float meets the limits.
    wider: list[WiderLayer] = []
    plain: list[OutputAccuracy] = []  # the figures without `wider`, in ONNX Runtime
    weight_bits: int = 8
    fallbacks: list[Fallback] = []
    # Of the products that could quantize their input at run time, those that do, and the others.
    integer_products: list[str] = []
    float_products: list[str] = []

    @property
    def heading(self) -> str:
        width = f" --weight-bits {self.weight_bits}" * (self.weight_bits != 8)
        return (
            f"--quantize {self.mode}{width}: {self.measured_on} against the float model, "
            f"on {self.samples:,} {self.sample_kind} sample{'s' * (self.samples != 1)}"
        )

    @property
    def details(self) -> list[str]:
        """The lines on perplexity, the samples, layers that are wider, and integer products."""
        lines = [str(output.perplexity) for output in self.outputs if output.perplexity]
        if origin := _MADE_UP_SAMPLES.get(self.sample_kind):
            lines.append(f"the samples are {origin}; --calibration DATA.npz measures on real ones")
        for bits, how in ((32, "in float"), (16, "with 16-bit activations")):
            if layers := [found.layer for found in self.wider if found.bits == bits]:
                lines.append(f"kept {how} for accuracy: {_names(layers)}")
        lines += [f"in plain int8, {x.name}: {x.figures}" for x in self.plain[:_MAX_LISTED_LAYERS]]
        groups: dict[tuple[int, str], list[str]] = {}
        for found in self.fallbacks:
            groups.setdefault((found.bits, found.reason), []).append(found.layer)
        lines += [f"{bits} bits for {_names(x)}: {why}" for (bits, why), x in groups.items()]
        if total := len(self.integer_products) + len(self.float_products):
            lines.append(
                f"{len(self.integer_products):,} of {counted(total, 'large product')} in integers, "
                "with the input quantized at run time"
                + f"; in float: {_names(self.float_products)}"
                * bool(self.float_products)
            )
        return lines

    @property
    def worst(self) -> list[LayerLoss]:
        return self.layers[:_MAX_LISTED_LAYERS]

    @property
    def summary(self) -> str:
        lines = [f"output {x.name!r}: top-1 agreement {x.top1}, {x.snr}" for x in self.outputs]
        lines += self.details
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


def _names(layers: Sequence[str]) -> str:
    return listing(map(short_layer_name, dict.fromkeys(layers)), _MAX_LISTED_LAYERS)


@dataclass
class Comparison:
    """The statistics of one output over all the samples."""

    name: str
    top1: Top1Stats
    errors: ErrorStats = field(default_factory=ErrorStats)
    perplexity: PerplexityStats = field(default_factory=PerplexityStats)

    def check(self, limits: AccuracyLimits) -> OutputAccuracy:
        """Checks the statistics against the limits, and returns the report's row."""
        top1, ratio = self.top1, self.errors.noise_to_signal
        shortfall, perplexity = limits.shortfall(self.errors, top1), None
        if tokens := self.perplexity.count:
            quantized, original = self.perplexity.perplexities
            perplexity = Perplexity(original=original, quantized=quantized, tokens=tokens)
            # A shift of all the logits counts as noise but changes nothing, so this is the fairer
            # test, once there are enough tokens for it.
            if tokens >= _FEWEST_TOKENS and not self.errors.not_finite:
                shortfall = limits.perplexity_shortfall(quantized, original)
        return OutputAccuracy(
            name=self.name,
            snr_db=decibels(ratio) if ratio else None,
            top1_agreement=round(1 - top1.changed / top1.count, 4) if top1.count else None,
            not_finite=self.errors.not_finite,
            perplexity=perplexity,
            shortfall=shortfall,
            is_measured=bool(self.errors.count),
        )


def compare_outputs(
    network: Network, run: Run, samples: Samples, model: LanguageModel | None
) -> list[Comparison]:
    """Compares `run` with the float `network`. Each carries its own state, so any drift shows."""
    found = {x: Comparison(x, Top1Stats(network.stream_axes.get(x))) for x in result_names(network)}
    steps, carried = samples.evaluation, {state.input for state in network.states}
    originals = samples.expected or (y for _, y in run_samples(network, open_model(network), steps))
    results = zip(run_samples(network, run, steps), originals, strict=True)
    for after, ((_, actual), expected) in enumerate(results, start=1):
        for name, output in found.items():
            output.errors.add(actual[name], expected[name])
            output.top1.add(actual[name], expected[name])
        if model and model.is_causal:
            scores, stats = (actual[model.scores], expected[model.scores]), found[model.scores]
            if not samples.are_real:
                stats.perplexity.add(*scores, None)
            elif after < len(steps) and carried.isdisjoint(steps[after]):
                stats.perplexity.add(*scores, model.first_token(steps[after]))
    return [*found.values()]

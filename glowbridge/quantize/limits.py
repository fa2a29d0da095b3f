"""The least accuracy that a quantized model must keep."""

import math
from dataclasses import dataclass

from glowbridge.quantize.metrics import ErrorStats, Top1Stats

_MIN_DECIBELS = -99.9
_MIN_CHANGES = 2  # One answer is too large a share of a few samples.


def decibels(ratio: float) -> float:
    return round(max(-10 * math.log10(ratio), _MIN_DECIBELS), 1)


@dataclass(frozen=True)
class AccuracyLimits:
    snr_db: float
    variance_db: float  # the signal-to-noise without the output's mean
    changed: float  # the share of top-1 answers, near ties aside
    zeroed_channels: float  # the share of an output's channels
    # Integers that differ may be other classes, or neighbouring levels of an image.
    changed_integers: float = 0.25
    integer_db: float = 20

    def shortfall(self, errors: ErrorStats, top1: Top1Stats) -> str | None:
        """How an output falls below these limits, if it does."""
        if errors.not_finite:
            return f"{errors.not_finite:,} of its values become NaN or infinite"
        snr = decibels(errors.noise_to_signal) if errors.noise_to_signal else math.inf
        clear = top1.clearly_changed
        if top1.count and clear is None:
            if snr < self.integer_db and _exceeds(top1.changed, top1, self.changed_integers):
                return _describe(top1.changed, top1, "values change", self.changed_integers)
            return None
        if clear and _exceeds(clear, top1, self.changed):
            return _describe(clear, top1, "top-1 answers change, near ties aside", self.changed)
        if snr < self.snr_db:
            return f"its signal-to-noise is {snr} dB, and the limit is {self.snr_db:g} dB"
        if (ratio := errors.noise_to_variance) and decibels(ratio) < self.variance_db:
            return (
                f"without its mean, its signal-to-noise is {decibels(ratio)} dB, and the limit is "
                f"{self.variance_db:g} dB"
            )
        if errors.zeroed_channels >= self.zeroed_channels:
            return (
                f"{errors.zeroed_channels:.0%} of its channels become zero beside the larger ones"
            )
        return None


def _exceeds(changed: int, top1: Top1Stats, ratio: float) -> bool:
    return changed >= _MIN_CHANGES and changed > ratio * top1.count


def _describe(changed: int, top1: Top1Stats, what: str, ratio: float) -> str:
    return f"{changed:,} of {top1.count:,} {what}, and the limit is {ratio:.0%}"


REAL_SAMPLE_LIMITS = AccuracyLimits(snr_db=10, variance_db=6, changed=0.1, zeroed_channels=0.2)
# Seeded inputs are unlike those that the model was trained on, so they only show gross damage.
SEEDED_SAMPLE_LIMITS = AccuracyLimits(
    snr_db=6, variance_db=0, changed=0.25, zeroed_channels=0.5, changed_integers=0.4
)
# The layers that are suggested for --keep-float should do more than just pass.
STRICT_LIMITS = AccuracyLimits(
    snr_db=20, variance_db=12, changed=0.03, zeroed_channels=0.1, changed_integers=0.1
)

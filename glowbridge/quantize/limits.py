"""The least accuracy that a quantized model must keep."""

import math
from dataclasses import dataclass

from glowbridge.quantize.differences import Answers, Difference

_LEAST_DECIBELS = -99.9
_FEWEST_CHANGES = 2  # One answer is too large a share of a few samples.


def decibels(share: float) -> float:
    return round(max(-10 * math.log10(share), _LEAST_DECIBELS), 1)


@dataclass(frozen=True)
class Limits:
    snr_db: float
    variance_db: float  # the signal-to-noise without the output's mean
    changed: float  # the share of top-1 answers, near ties aside
    zeroed: float  # the share of an output's channels
    # Integers that differ may be other classes, or neighbouring levels of an image.
    changed_integers: float = 0.25
    integer_db: float = 20

    def shortfall(self, difference: Difference, answers: Answers) -> str | None:
        """How an output falls below these limits, if it does."""
        if difference.not_finite:
            return f"{difference.not_finite:,} of its values become NaN or infinite"
        snr = decibels(difference.share) if difference.share else math.inf
        clear = answers.clearly_changed
        if answers.count and clear is None:
            if snr < self.integer_db and _exceeds(answers.changed, answers, self.changed_integers):
                return _describe(answers.changed, answers, "values change", self.changed_integers)
            return None
        if clear and _exceeds(clear, answers, self.changed):
            return _describe(clear, answers, "top-1 answers change, near ties aside", self.changed)
        if snr < self.snr_db:
            return f"its signal-to-noise is {snr} dB, and the limit is {self.snr_db:g} dB"
        if (share := difference.share_of_variance) and decibels(share) < self.variance_db:
            return (
                f"without its mean, its signal-to-noise is {decibels(share)} dB, and the limit is "
                f"{self.variance_db:g} dB"
            )
        if difference.zeroed >= self.zeroed:
            return f"{difference.zeroed:.0%} of its channels become zero beside the larger ones"
        return None


def _exceeds(changed: int, answers: Answers, share: float) -> bool:
    return changed >= _FEWEST_CHANGES and changed > share * answers.count


def _describe(changed: int, answers: Answers, what: str, share: float) -> str:
    return f"{changed:,} of {answers.count:,} {what}, and the limit is {share:.0%}"


ON_REAL_SAMPLES = Limits(snr_db=10, variance_db=6, changed=0.1, zeroed=0.2)
# Seeded inputs are unlike those that the model was trained on, so they only show gross damage.
ON_SEEDED_SAMPLES = Limits(snr_db=6, variance_db=0, changed=0.25, zeroed=0.5, changed_integers=0.4)
# The layers that are suggested for --keep-float should do more than just pass.
WITH_MARGIN = Limits(snr_db=20, variance_db=12, changed=0.03, zeroed=0.1, changed_integers=0.1)

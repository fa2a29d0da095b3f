"""Searches for a few layers that restore a model's accuracy when they stay in float.

It runs when a quantized model is below the accuracy limits. The error suggests what it finds as
`--keep-float` flags.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum

from glowbridge.quantize.accuracy import Comparison
from glowbridge.quantize.limits import STRICT_LIMITS, AccuracyLimits

_MAX_ROUNDS = 8  # Each round doubles the number of kept layers.
_MAX_RECHECKED = 8


class Grade(IntEnum):
    """How a quantized model compares with the accuracy limits."""

    FAILS = 0
    PASSES = 1
    HAS_MARGIN = 2

    @classmethod
    def of(cls, outputs: Sequence[Comparison], limits: AccuracyLimits) -> "Grade":
        if any(output.check(limits).shortfall for output in outputs):
            return cls.FAILS
        is_close = any(output.check(STRICT_LIMITS).shortfall for output in outputs)
        return cls.PASSES if is_close else cls.HAS_MARGIN


def find_layers_to_keep(
    rank: Callable[[Sequence[str]], list[str]], grade: Callable[[Sequence[str]], Grade]
) -> list[str]:
    """Returns layers that make the model pass when kept in float, or an empty list.

    Both callbacks take the layers that stay in float. `rank` orders the others by sensitivity, and
    `grade` measures the model. The worst layers are added in rounds, and then those that prove
    unnecessary are removed again.
    """
    kept: list[str] = []
    best: list[str] = []
    best_grade = Grade.FAILS
    for _ in range(_MAX_ROUNDS):
        # Ranking again finds the layers whose noise was hidden by that of the worst ones.
        ranked = [layer for layer in rank(kept) if layer not in kept]
        if not ranked:
            break
        # One layer has to be left, or nothing would be quantized.
        kept = kept + ranked[: max(min(len(kept), len(ranked) // 2), 1)]
        had_passed = bool(best)
        if (found := grade(kept)) > best_grade:
            best, best_grade = kept, found
        if best_grade is Grade.HAS_MARGIN or had_passed:
            break
    for layer in reversed(best[-_MAX_RECHECKED:]):
        if (fewer := [other for other in best if other != layer]) and grade(fewer) >= best_grade:
            best = fewer
    return best

"""Timing on a noisy machine: contenders take short turns, so that the noise falls on all alike."""

import statistics
from collections.abc import Callable, Sequence

from glowbridge.progress import Progress

# Makes that many calls, and returns the seconds that they took.
Timer = Callable[[int], float]

TURNS = 15
_TURN_SECONDS = 0.04


def median_seconds(timers: Sequence[Timer], progress: Progress) -> list[float]:
    """For each timer, the median over the turns of the time of one call."""
    counts = [_calls_per_turn(timer) for timer in timers]
    times: list[list[float]] = [[] for _ in timers]
    for turn in range(TURNS):
        progress(f"timing turn {turn + 1}/{TURNS}")
        for timer, count, own in zip(timers, counts, times, strict=True):
            timer(1)  # The previous contender has emptied the caches.
            own.append(timer(count) / count)
    return [statistics.median(own) for own in times]


def _calls_per_turn(timer: Timer) -> int:
    timer(2)  # First calls allocate, and fault pages in.
    count = 1
    while (seconds := timer(count)) < _TURN_SECONDS / 4:
        count *= 4
    return max(1, round(count * _TURN_SECONDS / seconds))

"""Times several functions fairly on a noisy machine.

They run interleaved, in short turns, so that noise affects all of them alike. Each one's result is
the median over the turns.
"""

import statistics
import time
from collections.abc import Callable, Iterable

from glowbridge.core.progress import Progress, silent

# A Timer makes the given number of calls, and returns the seconds that they took.
Timer = Callable[[int], float]

TURNS = 15
TURN_SECONDS = 0.04
_SLOW_SECONDS = 0.25  # A call this long warms the caches itself, and evens out its own noise.
_SLOW_TURNS = range(0, TURNS, 3)
_NAP_SECONDS, _MOST_NAPS = 0.012, 40  # Other threads' CPU time is counted only at each clock tick.


def timer_of(call: Callable[[], object]) -> Timer:
    """Wrap a Python function as a Timer."""

    def timer(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return time.perf_counter() - start

    return timer


def median_seconds(
    timers: Iterable[Timer],
    progress: Progress = silent,
    turn_seconds: float = TURN_SECONDS,
    *,
    use_threads: bool = False,
) -> dict[Timer, float]:
    """Return each timer's median time for one call."""
    estimates = {timer: _estimate(timer, turn_seconds) for timer in timers}
    times: dict[Timer, list[float]] = {timer: [] for timer in estimates}
    for turn in range(TURNS):
        progress(f"timing turn {turn + 1}/{TURNS}")
        for timer, estimate in estimates.items():
            if use_threads:
                _wait_until_idle()
            if estimate < _SLOW_SECONDS:
                timer(1)  # This warms the caches after the previous timer.
            elif turn not in _SLOW_TURNS:
                continue
            count = max(1, round(turn_seconds / estimate))
            times[timer].append(timer(count) / count)
    return {timer: statistics.median(own) for timer, own in times.items()}


def _wait_until_idle() -> None:
    """Wait until the last timer's threads stop spinning, since they would slow the next one."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - used < _NAP_SECONDS / 4:
            return


def _estimate(timer: Timer, turn_seconds: float) -> float:
    """Roughly time one call, to choose how many calls make a turn."""
    timer(2)  # First calls allocate, and fault pages in.
    count = 1
    while (seconds := timer(count)) < turn_seconds / 4:
        count *= 4
    return seconds / count

"""Prints the conditions and the moving pointers inside a loop over rows, in terms of its `step`."""

from glowbridge.backends.builtin.ir.calls import Motion, Steps


def condition(steps: Steps, total: int) -> str:
    """Returns the test for the steps in which a call runs, of `total` in all."""
    if steps.count == 1:
        return f"step == {steps.first}"
    terms = [f"step >= {steps.first}"] if steps.first else []
    terms += [f"step <= {steps.last}"] if steps.last + steps.period < total else []
    terms += [f"step % {steps.period} == 0"] if steps.period > 1 else []
    return " && ".join(terms) or "true"


def place(motion: Motion, steps: Steps) -> str:
    """Returns the index of the place at which a pointer is in the current step."""
    turn = "step" if steps.period == 1 else f"step / {steps.period}"
    ahead = motion.first - steps.first // steps.period
    if motion.first + steps.count <= motion.places:
        return f"({turn} {'-' if ahead < 0 else '+'} {abs(ahead)})" if ahead else turn
    ahead %= motion.places
    return f"({turn} + {ahead}) % {motion.places}" if ahead else f"{turn} % {motion.places}"

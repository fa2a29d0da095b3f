"""Detects checks that found no difference but did not show that the bundle is right either.

That happens when the reference rejects the inputs, or when its outputs are all NaN, empty or lost
in rounding noise. The verifier then tries other inputs, and fails if none help.
"""

from collections.abc import Iterable, Sequence

from glowbridge.verify.report import Check

GIVEN_INPUTS = "the given inputs"


def took_no_input(check: Check) -> bool:
    """Whether the reference rejected every input, or accepted only the all-zero one."""
    is_proved = any(output.is_proved for output in check.outputs)
    return not check.calls or (check.calls == 1 and bool(check.refusal) and not is_proved)


def why_inconclusive(check: Check, *, may_be_empty: bool = False) -> str | None:
    """The reason why a check that did not fail proves nothing, or None if it proves something.

    With `may_be_empty`, an output that had no elements is no such reason.
    """
    if check.failure:
        return None
    if took_no_input(check):
        taken = "none of the inputs" + (" but the one of all zeros" if check.calls else "")
        return f"{check.name}: {check.reference} took {taken}: {check.refusal}"
    proved = _proved([check])
    remedy = (
        "look for NaN and huge values in them"
        if check.name == GIVEN_INPUTS
        else "if an input is a setting, fix it with --const"
    )
    for output in check.outputs:
        if output.name not in proved and output.empty:
            if not may_be_empty:
                return f"{check.name}: the output {output.name!r} is empty"
        elif output.name not in proved:
            inputs = "every input" + (" but the one of all zeros" if output.compared else "")
            return (
                f"{check.name}: on {inputs}, the reference's output {output.name!r} is not "
                f"finite or is lost in its own rounding noise; {remedy}"
            )
    return None


def never_compared(checks: Sequence[Check], outputs: Iterable[str]) -> str | None:
    """A message about the first output that no check compared conclusively, if there is one."""
    proved = _proved(checks)
    missing = next((name for name in outputs if name not in proved), None)
    return missing and f"output {missing!r} was never compared, since no reference gives it"


def always_empty(checks: Sequence[Check]) -> list[str]:
    """The outputs that no check proved because they were empty, as a detector's are on noise."""
    proved = _proved(checks)
    empty = (output.name for check in checks for output in check.outputs if output.empty)
    return [name for name in dict.fromkeys(empty) if name not in proved]


def _proved(checks: Iterable[Check]) -> set[str]:
    return {output.name for check in checks for output in check.outputs if output.is_proved}

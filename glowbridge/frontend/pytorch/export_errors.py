"""Explains why a module failed to run or to export, with the user's line where it happened.

A remedy is given only if the kind of exception shows that it applies.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from glowbridge.core.errors import GlowbridgeError, ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.source_lines import causes, describe_line, failing_line
from glowbridge.frontend.pytorch.state.leaves import NO_STATE_HINT

# Takes the original exception and the code of the user's line. Returns the cause, or "" to quote
# the exception, and the remedy, or "" if none is known.
Diagnosis = Callable[[BaseException, str], tuple[str, str]]

_MISSING_OPERATOR = re.compile(r"No ONNX function found for <OpOverload\(op='([\w.]+)'")
_MISSING_QUANTIZED = re.compile(r"(?:the operator|unrecognized namespace) '?(quantized::\w+)")
_WRONG_TYPE = re.compile(r"\b(long|int|int64|integral|bool|boolean)(tensor)?\b", re.IGNORECASE)
_BRANCH_REMEDIES = {
    r"assert\b": "Remove the assert",
    r"while\b": "Loop a fixed number of times, and keep finished results with torch.where",
    r"(el)?if\b|.* if .* else ": "Compute both branches and choose with torch.where",
}


@contextlib.contextmanager
def explain_errors(failure: str, diagnose: Diagnosis) -> Iterator[None]:
    """Like `wrap_errors`, but names the user's line, and gets the remedy from `diagnose`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        *_, original = causes(error)
        if ours := next((x for x in causes(error) if isinstance(x, GlowbridgeError)), None):
            raise ours from ours.__cause__
        if frame := failing_line(error):
            failure = f"{failure} at {describe_line(frame)}"
        cause, remedy = diagnose(original, (frame.line or "") if frame else "")
        if cause:
            raise ModelError(f"{failure}: {cause}. {remedy}".rstrip(". ")) from error
        with wrap_errors(failure, remedy):
            raise


def diagnose_call(error: BaseException, _code: str, *, from_flags: bool) -> tuple[str, str]:
    """Diagnoses an eager call. `from_flags` says that `--shape` gave the inputs' types."""
    if from_flags and _WRONG_TYPE.search(str(error)):
        return "", "--shape makes floats unless told, as in NAME=1x16:int64"
    return "", ""


def diagnose_export(error: BaseException, code: str, *, numbers: Sequence[str]) -> tuple[str, str]:
    """Diagnoses a failed export. `numbers` are the module's states that are single numbers."""
    if found := _MISSING_OPERATOR.search(str(error)):
        operands = " on complex tensors" if "complex-valued" in str(error) else ""
        remedy = "Use torch.view_as_real first" if operands else "Write it with simpler operators"
        if not found[1].startswith(("aten.", "prims.")):
            remedy += f", or supply it in C with --custom-op {found[1]}=FILE.c"
        return f"its exporter doesn't have the operator {found[1]}{operands}", remedy
    if found := _MISSING_QUANTIZED.search(str(error)):
        remedy = "Compile the float module with --quantize"
        return f"its exporter doesn't have the operator {found[1]}", remedy
    needs_value = isinstance(error, GuardOnDataDependentSymNode)
    cause = "Python needs the value of a tensor there, which isn't known until the model runs"
    # A number may also be used under another name, as in `n = self.calls`.
    named = [name for name in numbers if re.search(rf"\b{re.escape(name.split('.')[-1])}\b", code)]
    if named or (numbers and needs_value):
        return cause if needs_value else "", (
            f"forward changes {listing(map(repr, named or numbers))} and reads it again, so that "
            "is state and not a constant. Use it only in arithmetic or as an index, not in an "
            f"`if`, a slice, a shape, int() or round(), {NO_STATE_HINT}"
        )
    if not needs_value:
        return "", ""
    remedies = (remedy for start, remedy in _BRANCH_REMEDIES.items() if re.match(start, code))
    return cause, next(remedies, "")

"""Formats C++ argument lists and initializers: it labels each item and breaks long lines."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowbridge.backends.builtin.ir.cpp import LINE_WIDTH

_MAX_ALIGNMENT = 40  # the last column at which a list's lines are aligned with its bracket


@dataclass(frozen=True)
class LabelledList:
    """Code such as `head(/*rows=*/64, /*columns=*/8)`, in any pair of `brackets`."""

    head: "Code"
    brackets: str
    items: Sequence[tuple[str, "Code"]]  # each label with its value

    def __str__(self) -> str:
        items = ", ".join(f"/*{label}=*/{value}" for label, value in self.items)
        return f"{self.head}{self.brackets[0]}{items}{self.brackets[1]}"


Code = str | LabelledList


def wrap(code: Code, prefix: str, suffix: str, deeper: int = 4) -> list[str]:
    """Returns the lines of `code` between a prefix, which has the indentation, and a suffix.

    A list that doesn't fit one line continues `deeper` columns in, or aligned with its bracket if
    it has only numbers. Numbers and other single words share lines; other items start their own.
    """
    line = f"{prefix}{code}{suffix}"
    if len(line) <= LINE_WIDTH or isinstance(code, str) or not code.items:
        return [line]
    # Template arguments go further in, to set them off from the list that follows.
    lines = wrap(code.head, prefix, code.brackets[0], deeper + 4)
    is_word = [isinstance(x, str) and x.lstrip("-").isalnum() for _, x in code.items]
    aligns = all(is_word) and len(lines[-1]) <= _MAX_ALIGNMENT
    indent = " " * (len(lines[-1]) if aligns else len(prefix) - len(prefix.lstrip()) + deeper)
    for i, (label, value) in enumerate(code.items):
        end = "," if i + 1 < len(code.items) else code.brackets[1] + suffix
        item = wrap(value, f"{indent}/*{label}=*/", end)
        joined = lines[-1] + (" " if i else "") + item[0].lstrip()
        if (is_word[i - 1] and is_word[i] if i else aligns) and len(joined) <= LINE_WIDTH:
            lines[-1] = joined
        else:
            lines += item
    return lines

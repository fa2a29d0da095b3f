"""Formats C++ argument lists and initializers: it labels each item and breaks long lines."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowbridge.backends.builtin.ir.cpp import LINE_WIDTH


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

    A list that doesn't fit one line continues `deeper` columns in. There, plain numbers share
    lines, and every other item starts its own.
    """
    line = f"{prefix}{code}{suffix}"
    if len(line) <= LINE_WIDTH or isinstance(code, str) or not code.items:
        return [line]
    indent = " " * (len(prefix) - len(prefix.lstrip()) + deeper)
    # Template arguments go further in, to set them off from the list that follows.
    lines, after_number = wrap(code.head, prefix, code.brackets[0], deeper + 4), False
    for count, (label, value) in enumerate(code.items, start=1):
        end = "," if count < len(code.items) else code.brackets[1] + suffix
        item = wrap(value, f"{indent}/*{label}=*/", end)
        is_number = isinstance(value, str) and value.lstrip("-").isalnum()
        shared = f"{lines[-1]} {item[0].lstrip()}"
        if is_number and after_number and len(shared) <= LINE_WIDTH:
            lines[-1] = shared
        else:
            lines += item
        after_number = is_number
    return lines

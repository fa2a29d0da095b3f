"""What the parts of a tokenizer.json have in common."""

from collections.abc import Iterator
from typing import Any

Part = dict[str, Any]

# The most characters that a stage may keep on the stack.
LONGEST_LOOKAHEAD = 1024


class UnsupportedError(Exception):
    """Its argument names the feature."""


def flattened(part: Part | None, key: str) -> Iterator[Part]:
    """The members of a part that may be missing, or a `Sequence` that lists them under `key`."""
    if part is not None and part["type"] == "Sequence":
        for member in part[key]:
            yield from flattened(member, key)
    elif part is not None:
        yield part

"""What the parts of a tokenizer.json have in common."""

from collections.abc import Iterator
from typing import Any

Component = dict[str, Any]

# The most characters that a stage may keep on the stack.
MAX_LOOKAHEAD = 1024


class UnsupportedError(Exception):
    """Its argument names the feature."""


def flatten_sequence(part: Component | None, key: str) -> Iterator[Component]:
    """The members of a part that may be missing, or a `Sequence` that lists them under `key`."""
    if part is not None and part["type"] == "Sequence":
        for member in part[key]:
            yield from flatten_sequence(member, key)
    elif part is not None:
        yield part

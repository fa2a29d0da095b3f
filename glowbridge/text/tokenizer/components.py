"""Helpers for the components of a tokenizer.json, such as its normalizer and its model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Component = dict[str, Any]

# The most characters that a stage may keep on the stack.
MAX_LOOKAHEAD = 1024


@dataclass(frozen=True)
class Stage:
    """A C++ stage, and how much longer it can make a word, which sizes the workspace."""

    type: str
    growth: int = 1  # a factor on the word's bytes
    added: int = 0  # bytes that it may put before the word


class UnsupportedError(Exception):
    """The tokenizer uses a feature that has no C++ stage. The argument names the feature."""


def flatten_sequence(part: Component | None, key: str) -> Iterator[Component]:
    """Yields a component, or the members that a `Sequence` lists under `key`, recursively."""
    if part is not None and part["type"] == "Sequence":
        for member in part[key]:
            yield from flatten_sequence(member, key)
    elif part is not None:
        yield part

"""Phrases that messages share."""

from collections.abc import Iterable

SCALAR = "scalar"  # the shape of no axes, in flags and messages


def listing(items: Iterable[str], most: int = 8) -> str:
    """The first few, so that a fault which a model has in every layer makes one short message."""
    items = list(items)
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def spell_dims(dims: Iterable[int | str]) -> str:
    words = list(map(str, dims))
    if any(len(word) > 1 and not word.lstrip("-").isdigit() for word in words):
        return f"[{', '.join(words)}]"  # Names would run together with the x between them.
    return "x".join(words) or SCALAR

"""Phrases that messages share."""

from collections.abc import Iterable


def listing(items: Iterable[str], most: int = 8) -> str:
    """The first few, so that a fault which a model has in every layer makes one short message."""
    items = list(items)
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")

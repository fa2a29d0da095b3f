"""Phrases that messages share."""

from collections.abc import Sequence


def listing(items: Sequence[str], most: int = 3) -> str:
    """The first few, so that a fault which a model has in every layer makes one short message."""
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")

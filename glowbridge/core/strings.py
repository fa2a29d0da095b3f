"""Words: the phrases that messages share, and those in a tensor's name."""

import difflib
import re
from collections.abc import Collection, Iterable

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
SCALAR = "scalar"  # the shape of no axes, in flags and messages


def listing(items: Iterable[str], most: int = 8) -> str:
    """The first few, so that a fault which a model has in every layer makes one short message."""
    items = list(items)
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_shape(dims: Iterable[int | str]) -> str:
    words = list(map(str, dims))
    if any(len(word) > 1 and not word.lstrip("-").isdigit() for word in words):
        return f"[{', '.join(words)}]"  # Names would run together with the x between them.
    return "x".join(words) or SCALAR


def name_words(name: str) -> list[str]:
    """In lower case, whether the name is in snake case or camel case."""
    return [word.lower() for word in _WORD.findall(name)]


def closest(name: str, known: Collection[str]) -> str:
    """The names in `known` that were most likely meant."""
    containing = sorted((other for other in known if name in other), key=len)[:3]
    similar = difflib.get_close_matches(name, known, n=5, cutoff=0)
    return listing(map(repr, dict.fromkeys([*containing, *similar])))

"""Finds what can be reached in a graph of any kind, given each item's neighbours."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """Returns `starts`, and every item that a chain of neighbours leads to from them."""
    reached = frontier = set(starts)
    while frontier := {other for item in frontier for other in neighbours(item)} - reached:
        reached |= frontier
    return reached

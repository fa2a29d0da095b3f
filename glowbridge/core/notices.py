"""Marks the notices that ask nothing of the user, so that a short report can leave them out."""

from collections.abc import Iterable


class RoutineNotice(str):
    """A notice about the compiler's own work. The manifest, `--json` and `--verbose` have it."""

    __slots__ = ()


def routine_among(notices: Iterable[str]) -> frozenset[str]:
    return frozenset(notice for notice in notices if isinstance(notice, RoutineNotice))

"""Keeps a report's notices short: marks those that ask nothing of the user, and groups the rest."""

import re
from collections.abc import Iterable

from glowbridge.core.strings import counted, short_layer_name

_MIN_GROUP = 3  # Fewer notices than this are listed one by one.
_LAYER = re.compile(r"(?<=layer ')[^']*(?=' \()")
_NAME_OR_SHAPE = re.compile(r"(?<!\w)'[^']*'(?!\w)|\d+(x\d+)+|\[[\d, ]*\]")


class RoutineNotice(str):
    """A notice about the compiler's own work. The manifest, `--json` and `--verbose` have it."""

    __slots__ = ()


def routine_among(notices: Iterable[str]) -> frozenset[str]:
    return frozenset(notice for notice in notices if isinstance(notice, RoutineNotice))


def grouped_notices(notices: Iterable[str]) -> list[str]:
    """Keeps the first of the notices that differ only in names and shapes, and counts the rest."""
    groups: dict[str, list[str]] = {}
    for notice in notices:
        groups.setdefault(_NAME_OR_SHAPE.sub("", notice), []).append(notice)
    lines: list[str] = []
    for first, *rest in groups.values():
        if len(rest) + 1 < _MIN_GROUP:
            lines += first, *rest
        elif _LAYER.search(first):
            lines.append(f"{first} The same goes for {counted(len(rest), 'more layer')}.")
        else:
            lines.append(f"{first.rstrip('.')}. There are {len(rest):,} more notices like this.")
    return [_LAYER.sub(lambda name: short_layer_name(name[0]), line) for line in lines]

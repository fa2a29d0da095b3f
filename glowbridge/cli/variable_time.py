"""Prints where a bundle's time depends on its data, for `compile` and `inspect`."""

from collections.abc import Sequence

from glowbridge.bundle.variable_time import VariableTime
from glowbridge.cli.terminal import print_line
from glowbridge.core.strings import listing, short_layer_name

_MAX_LINES = 4  # The short report has no more lines than this.


def print_variable_times(found: Sequence[VariableTime], every: bool, has_state: bool) -> None:
    """Print a line for each cause, or with `every`, for each cause in each layer.

    The CPU's arithmetic concerns all float bundles, so the short form mentions it only for one
    that runs step by step, whose caller is likely to have a deadline.
    """
    groups: dict[object, list[VariableTime]] = {}
    for record in found:
        if record.layers or every or has_state:
            groups.setdefault(record if every else record.cause, []).append(record)
    shown = list(groups.values())[: None if every else _MAX_LINES]
    for group in shown:
        print_line(f"time depends on the data: {_describe(group)}")
    if rest := list(groups)[len(shown) :]:
        print_line(f"time depends on the data: {listing(map(str, rest))} (see --verbose)")


def _describe(group: Sequence[VariableTime]) -> str:
    worst = max(group, key=lambda record: record.slowdown or 0)
    names = [repr(short_layer_name(x.layers[0])) for x in (worst, *group) if x.layers]
    where = f" in {listing(dict.fromkeys(names), most=1)}" if names else ""
    factor = f", up to about {worst.slowdown:g} times as long" if worst.slowdown else ""
    return f"{worst.cause}{where}{factor}. Worst case: {worst.worst_case}."

"""Prints the short forms of a report's parts, which fit one screen whatever the model's size.

`--verbose` prints the tables of `reports.py` instead.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from glowbridge.bundle.compiled import FloatLayer
from glowbridge.bundle.manifest import Memory
from glowbridge.bundle.plan import Plan, Sharing
from glowbridge.cli.terminal import print_line, print_table
from glowbridge.core.notices import grouped_notices
from glowbridge.core.strings import counted, format_shape, listing

if TYPE_CHECKING:
    from glowbridge.quantize import Accuracy
    from glowbridge.verify.report import Emulated

_MIN_GROUP = 3  # Fewer tensors than this are listed one by one.
_MAX_ROWS = 6  # for each role, and for the accuracy of outputs
_HEADINGS = "tensor", "role", "type", "shape", "carried from", "scale", "zero point"


class _Row(NamedTuple):
    name: str
    role: str
    dtype: str
    shape: str
    source: str = ""  # the output that a state is carried from
    scale: str = ""
    zero_point: str = ""


def print_tensors(report: Mapping[str, Any]) -> None:
    """Print one table. A state takes one row, and so do tensors that differ only by a number."""
    sources = {state["input"]: state["output"] for state in report["states"]}
    inputs = [
        _row(report, tensor, "input", sources.get(tensor["name"], ""))
        for tensor in report["inputs"]
    ]
    outputs = [
        _row(report, x, "output") for x in report["outputs"] if x["name"] not in sources.values()
    ]
    rows: list[_Row] = []
    for role in ("input", "output", "state"):
        groups = _group([row for row in (*inputs, *outputs) if row.role == role])
        rows += map(_merge, groups[:_MAX_ROWS])
        if rest := sum(map(len, groups[_MAX_ROWS:])):
            rows.append(_Row(f"and {rest:,} more (see --verbose)", role, "", ""))
    used = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
    print_table([_HEADINGS[i] for i in used], [[row[i] for i in used] for row in rows])
    print_lengths(report)


def shape_text(tensor: Mapping[str, Any], report: Mapping[str, Any]) -> str:
    """Format a tensor's shape, with the name of the run-time length on each open axis.

    A stream's tensors have the shapes of the largest block.
    """
    lengths = {} if report.get("stream") else tensor.get("lengths", {})
    names = {int(axis): name for axis, name in lengths.items()}
    return format_shape(names.get(axis, size) for axis, size in enumerate(tensor["shape"]))


def print_row_loops(plan: Plan, activations: int) -> None:
    """Say what the chosen plan trades, unless it runs every layer whole."""
    for each in plan.alternatives:
        if each.activations == activations and each.loops:
            fastest = plan.alternatives[0]
            print_line(
                f"by rows: {counted(each.looped_layers, 'layer')}, which saves "
                f"{fastest.activations - activations:,} bytes of RAM for about "
                f"{each.instructions / fastest.instructions - 1:.1%} more instructions"
            )


def print_sharing(sharing: Sharing) -> None:
    if sharing.divided_calls:
        share = f", with {sharing.divided_share:.1%} of the multiply-adds"
        calls = f"{sharing.divided_calls:,} of {counted(sharing.calls, 'kernel call')}"
        outcome = f"they share {calls}{share if sharing.divided_share else ''}"
    elif sharing.threads > 1:
        outcome = "no layer is both large enough and of a kind that is shared"
    else:
        outcome = "nothing is shared"
    print_line(f"threads: up to {sharing.threads}; {outcome}")


def print_lengths(report: Mapping[str, Any]) -> None:
    if report.get("stream"):
        _print_stream(report)
    elif lengths := report.get("lengths"):
        ranges = (f"{length['name']} = {length['low']}..{length['high']}" for length in lengths)
        print_line(f"run-time lengths: {', '.join(ranges)}")


def _print_stream(report: Mapping[str, Any]) -> None:
    stream = report["stream"]
    name, record = next(iter(stream["inputs"].items()))
    axis, multiple = record["axis"], stream["multiple"]
    most = next(x["shape"][axis] for x in report["inputs"] if x["name"] == name)
    sizes = f"{multiple:,} to {most:,}" if multiple < most else f"{most:,}"
    print_line(f"stream: blocks of {sizes} along axis {axis} of {name!r}, multiple {multiple:,}")
    if window := stream.get("window"):
        print_line(f"window: each step gives the result for the last {window:,} positions")
    for name, output in stream["outputs"].items():
        if output["axis"] is not None:
            tail = f", and a flush gives {output['tail']:,}" if "tail" in output else ""
            print_line(f"delay:  {counted(output['delay'], 'position')} of {name!r}{tail}")


def _row(report: Mapping[str, Any], tensor: Mapping[str, Any], role: str, source: str = "") -> _Row:
    scaling = (f"{tensor['scale']:.9g}", str(tensor["zero_point"])) if tensor.get("scale") else ()
    role = "state" if source else role
    shape = shape_text(tensor, report)
    return _Row(tensor["name"], role, tensor["dtype"], shape, source, *scaling)


def _group(rows: Sequence[_Row]) -> list[list[_Row]]:
    groups: dict[_Row, list[_Row]] = {}
    for row in rows:
        name, source = (re.sub(r"\d+", "", text) for text in (row.name, row.source))
        groups.setdefault(row._replace(name=name, source=source), []).append(row)
    return [
        part
        for group in groups.values()
        for part in ([group] if len(group) >= _MIN_GROUP else [[row] for row in group])
    ]


def _merge(group: Sequence[_Row]) -> _Row:
    first = group[0]
    if len(group) == 1:
        return first
    return first._replace(
        name=f"{_wildcard([row.name for row in group])} ({len(group):,})",
        source=first.source and _wildcard([row.source for row in group]),
    )


def _wildcard(names: Sequence[str]) -> str:
    """Write names as one, with a `*` where they differ."""
    start = commonprefix(names)  # noqa: RUF071
    end = commonprefix([name.removeprefix(start)[::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{start}*{end}"


def print_memory(memory: Memory) -> None:
    constant = f"{memory.constant:,} constant"
    if memory.code is None or memory.flash is None:
        print_line(f"flash: {constant} bytes, and the code")
    else:
        print_line(f"flash: {memory.flash:,} bytes ({constant}, {memory.code:,} code)")
    stack = "" if memory.stack is None else f", and at most {memory.stack:,} of stack"
    print_line(
        f"RAM:   {memory.ram:,} bytes ({memory.mutable:,} mutable, "
        f"{memory.activations:,} activations){stack}"
    )
    if memory.history is not None:
        print_line(f"history: {memory.history:,} of the mutable bytes")


def print_float_layers(layers: Sequence[FloatLayer]) -> None:
    if layers:
        counts = Counter(layer.operator for layer in layers).most_common()
        operators = listing((f"{count:,} {operator}" for operator, count in counts), most=4)
        print_line(f"left in float: {operators} (--verbose says why)")


def print_notices(notices: Sequence[str], routine: Collection[str]) -> None:
    """Print the notices that aren't routine. One said of many layers or tensors is printed once."""
    for notice in grouped_notices(x for x in notices if x not in routine):
        print_line(f"notice: {notice}")


def print_accuracy(accuracy: Accuracy) -> None:
    print_line(accuracy.heading)
    for output in accuracy.outputs[:_MAX_ROWS]:
        print_line(f"  {output.name}: {output.figures}")
    if rest := accuracy.outputs[_MAX_ROWS:]:
        print_line(f"  and {counted(len(rest), 'more output')} (see --verbose)")
    for line in accuracy.details:
        print_line(f"  {line}")


def print_emulated(emulated: Emulated) -> None:
    measured = {
        "instructions per inference": emulated.instructions,
        "bytes of stack used": emulated.stack_used,
    }
    if figures := [f"{n:,} {what}" for what, n in measured.items() if n is not None]:
        print_line(f"under {emulated.emulator}: {', '.join(figures)}")

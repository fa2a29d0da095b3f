"""What `inspect` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glowbridge.cli.reports import print_labelled, print_memory, print_tensors
from glowbridge.cli.terminal import print_json, print_line, print_table

if TYPE_CHECKING:
    from glowbridge.inspection import Inspection


def print_inspection(found: Inspection, as_json: bool) -> None:
    report = found.model_dump(mode="json")
    if as_json:
        print_json(report)
        return
    what = f"{found.kind} model"
    if build := found.bundle:
        what = f"{build.backend} back end, target {build.target}, optimized for {build.optimize}"
    print_line(f"{found.name}: {what}\n", "bold")
    for tensor in (*report["inputs"], *report["outputs"]):
        tensor.update({key: "?" for key in ("dtype", "shape") if tensor[key] is None})
    print_tensors(report)
    rows = [(operator, f"{count:,}") for operator, count in found.operators.items()]
    print_table(("operator", "layers"), rows, numbers=1)
    if build:
        print_memory(build.memory)
    work = found.multiply_adds
    print_line(f"parameters: {found.parameters:,}")
    print_line(f"multiply-adds: {'unknown until every shape is' if work is None else f'{work:,}'}")
    print_labelled("notice", found.notices)
    print_labelled("blocker", map(str, found.blockers), "red")
    if not found.blockers and not build:
        print_line("nothing blocks compiling it", "bold green")

"""Prints the report of `glowbridge inspect`, and handles its `--html` flag."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from glowbridge.cli import summary
from glowbridge.cli.reports import print_float_layers, print_labelled, print_memory, print_tensors
from glowbridge.cli.terminal import print_json, print_line, print_table, progress_and_errors
from glowbridge.cli.variable_time import print_variable_times
from glowbridge.core.errors import UsageError, grouped
from glowbridge.core.notices import grouped_notices

if TYPE_CHECKING:
    from glowbridge.tools.inspect import Inspection
    from glowbridge.tools.inspect.summary import BuildInfo

Html = Annotated[bool, Option("--html", help="Draw a bundle's memory plan and layers as a page.")]
PageFile = Annotated[
    Path | None, Argument(metavar="[FILE]", help="The page of --html; by default DIR/NAME.html.")
]


def write_html(bundle: Path, file: Path | None, html: bool, as_json: bool) -> None:
    with progress_and_errors(as_json):
        if not html:
            raise UsageError(f"inspect takes one model or bundle; for a page, write --html {file}")
        from glowbridge.tools.inspect.page import write_page

        page = write_page(bundle, file)
    if as_json:
        print_json({"page": str(page)})
    else:
        print_line(f"wrote {page}")


def print_inspection(found: Inspection, as_json: bool, verbose: bool) -> None:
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
    (print_tensors if verbose else summary.print_tensors)(report)
    rows = [(operator, f"{count:,}") for operator, count in found.operators.items()]
    print_table(("operator", "layers"), rows, numbers=1)
    print_float_layers(found.float_layers)
    if build:
        print_memory(build.memory)
        _print_alternatives(build)
        if build.sharing:
            summary.print_sharing(build.sharing)
        print_variable_times(build.variable_time, verbose, bool(found.states or found.stream))
    work = found.multiply_adds
    print_line(f"parameters: {found.parameters:,}")
    count = "unknown until every shape is" if work is None else f"{work:,}"
    print_line(f"multiply-adds{' at the longest' if found.lengths else ''}: {count}")
    print_labelled("notice", found.notices if verbose else grouped_notices(found.notices))
    print_labelled(
        "blocker", map(str, found.blockers if verbose else grouped(found.blockers)), "red"
    )
    if not found.blockers and not build:
        print_line("nothing blocks compiling it", "bold green")


def _print_alternatives(build: BuildInfo) -> None:
    """Print RAM against instructions, for each plan that `--max-ram` can choose."""
    rows = [
        (
            "this bundle" if plan.activations == build.memory.activations else "",
            f"{build.memory.mutable + plan.activations:,}",
            f"{plan.instructions:,}",
            f"{plan.instructions / build.alternatives[0].instructions - 1:+.1%}",
            f"{plan.looped_layers:,}",
        )
        for plan in build.alternatives
    ]
    if rows:
        headings = "plans", "RAM", "estimated instructions", "added", "layers run by rows"
        print_table(headings, rows, numbers=4)

"""The `bench` command, which prints the timings that `tools/bench` measures."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from glowbridge.cli import flags
from glowbridge.cli.reports import print_labelled
from glowbridge.cli.terminal import print_json, print_line, print_table, progress_and_errors
from glowbridge.core.strings import format_shape, short_layer_name

if TYPE_CHECKING:
    from glowbridge.tools.bench.profiler import Breakdown, CallTime

_LONGEST_TITLE = 56

_Layers = Annotated[
    bool, Option("--layers", help="Time each kernel call too, against this core's limits.")
]
_Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=N", help="Time at this run-time length, and not the longest."),
]
_Against = Annotated[
    Path | None, Option(metavar="DIR", help="Another bundle of the same model, to time beside it.")
]
_Tflite = Annotated[
    Path | None,
    Option(metavar="FILE", exists=True, dir_okay=False, help="The same model, for LiteRT to run."),
]


def bench(
    folder: flags.BundlePath,
    layers: _Layers = False,
    tflite: _Tflite = None,
    dims: _Dims = None,
    threads: flags.Threads = 1,
    against: _Against = None,
    as_json: flags.Json = False,
) -> None:
    """Time a bundle beside ONNX Runtime, and beside OpenVINO and Glow where they are at hand."""
    with progress_and_errors(as_json) as progress:
        from glowbridge.tools.bench import bench_folder

        benchmark = bench_folder(
            folder,
            progress,
            layers=layers,
            tflite=tflite,
            dims=dims or (),
            threads=threads,
            against=against,
        )
    if as_json:
        print_json(benchmark.model_dump(mode="json"))
        return
    lengths = "".join(f", {name}={value}" for name, value in benchmark.lengths.items())
    cores = "one thread" if threads == 1 else f"{threads} threads"
    print_line(
        f"{benchmark.name}, target {benchmark.target}{lengths}: {cores}, "
        f"medians of {benchmark.turns} turns\n",
        "bold",
    )
    if benchmark.layers:
        _print_breakdown(benchmark.layers, benchmark.seconds)
    rows = [("bundle", _microseconds(benchmark.seconds), "")]
    rows += [
        (peer.name, _microseconds(peer.seconds), f"{peer.speedup:.2f}x") for peer in benchmark.peers
    ]
    print_table(("", "microseconds a call", "the bundle's speed against it"), rows, numbers=2)
    if others := [(peer.name, peer.memory) for peer in benchmark.peers if peer.memory]:
        sizes = [
            (name, *(f"{size or 0:,}" for size in (m.constant, m.mutable, m.activations, m.code)))
            for name, m in (("bundle", benchmark.memory), *others)
        ]
        print_table(("bytes", "constant", "mutable", "activations", "code"), sizes, numbers=4)
    print_labelled("note", benchmark.notes)


def _print_breakdown(breakdown: Breakdown, seconds: float) -> None:
    headings = ("layers", "kernel", "result", "bound by", "microseconds", "share", "over its floor")
    print_table(headings, map(_call_row, breakdown.calls), numbers=3)
    peaks, floor = breakdown.peaks, breakdown.floor
    print_line(
        f"This core does {peaks.float_multiply_adds / 1e9:,.1f} G float or "
        f"{peaks.int8_multiply_adds / 1e9:,.1f} G int8 multiply-adds a second, "
        f"and reads weights of this size at {peaks.weight_bytes / 1e9:,.1f} GB/s."
    )
    if floor.seconds:
        print_line(
            f"With {floor.multiply_adds:,} multiply-adds and {floor.weights:,} bytes of weights, "
            f"the model's floor is {_microseconds(floor.seconds)} microseconds, bound by "
            f"{floor.bound_by}. The bundle takes {seconds / floor.seconds:.2f} times that."
        )
    print_line("")


def _call_row(call: CallTime) -> tuple[str, ...]:
    floor = call.floor
    return (
        _shortened(", ".join(map(short_layer_name, call.layers))) or "a copy to an output",
        call.kernel.partition("<")[0],
        "" if call.shape is None else format_shape(call.shape),
        floor.bound_by if floor.seconds else "",
        _microseconds(call.seconds),
        f"{call.share:.1%}",
        f"{call.seconds / floor.seconds:,.2f}x" if floor.seconds else "",
    )


def _shortened(title: str) -> str:
    """Cut the middle out of a long title, keeping the call's first layer and its last."""
    half = _LONGEST_TITLE // 2
    return title if len(title) <= _LONGEST_TITLE else f"{title[: half - 3]}...{title[-half:]}"


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f}"

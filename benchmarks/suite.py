"""Compiles and times the speed suite, and prints the tables of docs/performance.md.

    python benchmarks/suite.py MODELS_DIR [--only NAME ...] [--plot FILE.svg]
                               [--bundles DIR] [--build-only] [--against DIR]

MODELS_DIR holds NAME.onnx for each model, and NAME.tflite where LiteRT is to run it too.
Everything goes through the command line, as a user's build would, so the seconds and the peak
memory are those of a whole `glowbridge compile`. OpenVINO's column is filled where it is
installed, and Glow's when GLOW_MODEL_COMPILER names its model-compiler.

--bundles keeps the bundles, and uses those that are there already. To compare two versions, run
this script with the other one's Python and `--bundles OLD --build-only`, and then pass
`--against OLD`. Its bundles take turns with the others, but don't count as a peer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from plot import speedup_plot

GROUPS = {
    "float": (
        *("lstm_step", "bilstm_tagger", "audio_gru", "encoder", "mobilenet_v2"),
        *("resnet18", "kws", "resnet8", "vww", "anomaly", "silero_vad"),
    ),
    "int8": ("kws_int8", "resnet8_int8", "vww_int8", "anomaly_int8", "sww_int8"),
}
MODELS = (*GROUPS["float"], *GROUPS["int8"])
FLAGS = {"silero_vad": ("--shape=input=1x576", "--shape=state=2x1x128", "--const=sr=16000")}
PEERS = ("ONNX Runtime", "OpenVINO", "LiteRT", "Glow")

SPEEDUP_HEADINGS = ("Over ONNX Runtime", "Over the best peer")
TIME_HEADINGS = ("Model", "glowbridge", *PEERS, *SPEEDUP_HEADINGS, "Time over floor")
SIZE_HEADINGS = (
    *("Model", "Code, speed", "Code, size", "Weights, speed", "Weights, size"),
    *("Compile, s", "Peak memory, MB"),
)
MEMORY_HEADINGS = (
    *("Model", "Activations, speed", "Activations, size", "Their lower bound"),
    *("Glow's activations", "Glow's code", "Glow's weights"),
)
CHANGE_HEADINGS = ("Model", "Time before", "Time now", "Ratio", "Flash before", "Flash now")


@dataclass(frozen=True)
class Run:
    report: dict[str, Any]
    seconds: float
    peak_bytes: int  # The larger of the command's peak and its C++ compiler's.


@dataclass(frozen=True)
class Measurement:
    name: str
    speed: Run
    size: Run
    bench: dict[str, Any]
    earlier: dict[str, Any] | None  # The report on the bundle of `--against`.

    def peer(self, name: str) -> dict[str, Any]:
        return next((peer for peer in self.bench["peers"] if peer["name"].startswith(name)), {})

    @property
    def speedups(self) -> tuple[float, float]:
        """The bundle's speed-up over ONNX Runtime, and over the fastest peer."""
        return self.peer(PEERS[0])["speedup"], min(peer["speedup"] for peer in self.bench["peers"])

    def time_cells(self) -> list[str]:
        own = self.bench["seconds"]
        times = [own, *(self.peer(name).get("seconds") for name in PEERS)]
        ratios = [*self.speedups, own / self.bench["layers"]["floor"]["seconds"]]
        return [
            f"`{self.name}`",
            *("" if seconds is None else f"{seconds * 1e6:,.1f}" for seconds in times),
            *(f"{ratio:.2f}" for ratio in ratios),
        ]

    def size_cells(self) -> list[str]:
        runs = self.speed, self.size
        counts = [run.report["memory"][key] for key in ("code", "constant") for run in runs]
        cost = f"{self.speed.seconds:.1f}", f"{self.speed.peak_bytes / 1e6:,.0f}"
        return [f"`{self.name}`", *(f"{count:,}" for count in counts), *cost]

    def memory_cells(self) -> list[str]:
        speed, size = (run.report["memory"] for run in (self.speed, self.size))
        glow = self.peer("Glow").get("memory", {})
        counts = [speed["activations"], size["activations"], size["activations_lower_bound"]]
        counts += [glow.get(key) for key in ("activations", "code", "constant")]
        return [f"`{self.name}`", *("" if count is None else f"{count:,}" for count in counts)]

    def change_cells(self) -> list[str]:
        assert self.earlier
        both = self.earlier, self.bench
        return [
            f"`{self.name}`",
            *(f"{each['seconds'] * 1e6:,.1f}" for each in both),
            f"{1 / self.earlier['speedup']:.3f}",
            *(f"{each['memory']['flash']:,}" for each in both),
        ]


def glowbridge(*arguments: str | Path) -> Run:
    command = [sys.executable, "-m", "glowbridge", *map(str, arguments), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command[2:])} failed:\n{printed.decode()}")
    return Run(json.loads(printed), time.perf_counter() - start, usage.ru_maxrss * 1024)


def compile_verified(model: Path, bundles: Path, optimize: str) -> Run:
    """Compile into BUNDLES/NAME/OPTIMIZE, unless the record of such a run lies beside it."""
    folder = bundles / model.stem / optimize
    record = folder.with_suffix(".json")
    if record.is_file() and folder.is_dir():
        return Run(**json.loads(record.read_text()))
    print(f"compiling {model.stem} for {optimize}", file=sys.stderr)
    flags = FLAGS.get(model.stem, ())
    run = glowbridge("compile", model, "-o", folder, "--optimize", optimize, *flags)
    verification = run.report["verification"]
    if verification["status"] != "passed":
        sys.exit(f"{model} is {verification['status']}: {verification['reason']}")
    record.write_text(json.dumps(asdict(run)))
    return run


def measure(model: Path, runs: Sequence[Run], bundles: Path, against: Path | None) -> Measurement:
    print(f"measuring {model.stem}", file=sys.stderr)
    tflite = model.with_suffix(".tflite")
    flags = ["--layers", *([f"--tflite={tflite}"] if tflite.is_file() else [])]
    flags += [f"--against={against / model.stem / 'speed'}"] if against else []
    bench = glowbridge("bench", bundles / model.stem / "speed", *flags).report
    earlier = bench["peers"].pop() if against else None  # `bench` lists it last.
    return Measurement(model.stem, *runs, bench, earlier)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (headings, ["---", *["---:"] * (len(headings) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def print_means(results: Sequence[Measurement]) -> None:
    rows = []
    for title, names in {**GROUPS, "all": MODELS}.items():
        if speedups := [result.speedups for result in results if result.name in names]:
            means = map(statistics.geometric_mean, zip(*speedups, strict=True))
            rows.append([f"{title} ({len(speedups)})", *(f"{mean:.2f}" for mean in means)])
    print_table(("Geometric mean", *SPEEDUP_HEADINGS), rows)


def print_conditions(results: Sequence[Measurement]) -> None:
    benches = [result.bench for result in results]
    peers = dict.fromkeys(peer["name"] for bench in benches for peer in bench["peers"])
    floats, integers = (
        statistics.median(bench["layers"]["peaks"][key] for bench in benches) / 1e9
        for key in ("float_multiply_adds", "int8_multiply_adds")
    )
    print(f"Target {benches[0]['target']}, one thread, against {', '.join(peers)}.")
    print(f"Peaks: {floats:.0f} G float and {integers:.0f} G int8 multiply-adds a second.")
    for result in results:
        for note in result.bench["notes"]:
            print(f"- `{result.name}`: {' '.join(note.split())}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile and time the speed suite.")
    parser.add_argument("folder", type=Path, metavar="MODELS_DIR")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the speed-ups")
    parser.add_argument("--bundles", type=Path, metavar="DIR", help="keep and reuse bundles here")
    parser.add_argument("--build-only", action="store_true", help="fill --bundles, and stop")
    parser.add_argument("--against", type=Path, metavar="DIR", help="another version's --bundles")
    arguments = parser.parse_args()
    models = [arguments.folder / f"{name}.onnx" for name in arguments.only]
    if missing := [model.name for model in models if not model.is_file()]:
        parser.error(f"{arguments.folder} lacks {', '.join(missing)}; choose others with --only")
    if arguments.build_only and not arguments.bundles:
        parser.error("--build-only needs --bundles")
    with tempfile.TemporaryDirectory() as scratch:
        bundles = arguments.bundles or Path(scratch)
        built = {m: [compile_verified(m, bundles, x) for x in ("speed", "size")] for m in models}
        if arguments.build_only:
            return
        results = [measure(m, runs, bundles, arguments.against) for m, runs in built.items()]
    print_means(results)
    print_table(TIME_HEADINGS, (result.time_cells() for result in results))
    print_table(SIZE_HEADINGS, (result.size_cells() for result in results))
    print_table(MEMORY_HEADINGS, (result.memory_cells() for result in results))
    if arguments.against:
        print_table(CHANGE_HEADINGS, (result.change_cells() for result in results))
    print_conditions(results)
    if arguments.plot:
        speedups = {result.name: result.speedups for result in results}
        arguments.plot.write_text(
            speedup_plot(speedups, [text.replace("Over", "over") for text in SPEEDUP_HEADINGS])
        )


if __name__ == "__main__":
    main()

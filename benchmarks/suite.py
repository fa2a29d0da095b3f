"""Compiles and times the speed suite, and prints a Markdown table.

    python benchmarks/suite.py MODELS_DIR [--only NAME ...]

MODELS_DIR holds NAME.onnx for each model. Everything goes through the command line, as a user's
build would, so the seconds and the peak memory are those of a whole `glowbridge compile`.
Glow's columns are filled when GLOW_MODEL_COMPILER names its model-compiler.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FLOAT_MODELS = (
    *("lstm_step", "bilstm_tagger", "audio_gru", "encoder", "mobilenet_v2"),
    *("resnet18", "kws", "resnet8", "vww", "anomaly"),
)
MODELS = (*FLOAT_MODELS, "silero_vad")
FLAGS = {"silero_vad": ("--shape=input=1x576", "--shape=state=2x1x128", "--const=sr=16000")}

HEADINGS = (
    *("model", "bundle, µs", "ONNX Runtime, µs", "speed-up", "Glow, µs"),
    *("activations, speed", "activations, size", "Glow's"),
    *("code, speed", "code, size", "Glow's", "constants", "Glow's"),
    *("compile and verify, s", "peak, MB"),
)


@dataclass(frozen=True)
class Run:
    report: dict[str, Any]
    seconds: float
    peak_bytes: int  # of the command or of its compiler, whichever was larger


@dataclass(frozen=True)
class Measurement:
    name: str
    speed: Run
    size: Run
    bench: dict[str, Any]

    @property
    def speedup(self) -> float:
        return float(self.bench["peers"][0]["speedup"])

    def cells(self) -> list[str]:
        speed, size = self.speed.report["memory"], self.size.report["memory"]
        glow = next((peer for peer in self.bench["peers"] if peer["name"] == "Glow"), None)
        activations, code, constant = (
            glow and glow["memory"][key] for key in ("activations", "code", "constant")
        )
        counts = [speed["activations"], size["activations"], activations]
        counts += [speed["code"], size["code"], code, speed["constant"], constant]
        return [
            f"`{self.name}`",
            f"{self.bench['seconds'] * 1e6:,.1f}",
            f"{self.bench['peers'][0]['seconds'] * 1e6:,.1f}",
            f"{self.speedup:.2f}",
            f"{glow['seconds'] * 1e6:,.1f}" if glow else "",
            *("" if count is None else f"{count:,}" for count in counts),
            f"{self.speed.seconds:.1f}",
            f"{self.speed.peak_bytes / 1e6:,.0f}",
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


def compile_verified(model: Path, folder: Path, optimize: str) -> Run:
    flags = FLAGS.get(model.stem, ())
    run = glowbridge("compile", model, "-o", folder, "--optimize", optimize, *flags)
    verification = run.report["verification"]
    if verification["status"] != "passed":
        sys.exit(f"{model} is {verification['status']}: {verification['reason']}")
    return run


def measure(model: Path) -> Measurement:
    print(f"measuring {model.stem}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        speed = compile_verified(model, Path(scratch, "speed"), "speed")
        size = compile_verified(model, Path(scratch, "size"), "size")
        bench = glowbridge("bench", Path(scratch, "speed"))
    return Measurement(model.stem, speed, size, bench.report)


def print_table(results: list[Measurement]) -> None:
    rule = ["---", *["---:"] * (len(HEADINGS) - 1)]
    for cells in (HEADINGS, rule, *(result.cells() for result in results)):
        print(f"| {' | '.join(cells)} |")
    bench = results[0].bench
    print(f"\nTarget {bench['target']}, one thread, against {bench['peers'][0]['name']}.")
    if speedups := [result.speedup for result in results if result.name in FLOAT_MODELS]:
        mean = statistics.geometric_mean(speedups)
        print(f"Geometric mean of the speed-ups on {len(speedups)} float models: {mean:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile and time the speed suite.")
    parser.add_argument("folder", type=Path, metavar="MODELS_DIR")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    arguments = parser.parse_args()
    models = [arguments.folder / f"{name}.onnx" for name in arguments.only]
    if missing := [model.name for model in models if not model.is_file()]:
        parser.error(f"{arguments.folder} lacks {', '.join(missing)}; choose others with --only")
    print_table([measure(model) for model in models])


if __name__ == "__main__":
    main()

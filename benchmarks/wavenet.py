"""Streams a WaveNet of Neural Amp Modeler's standard size, and checks its results, size and speed.

    python benchmarks/wavenet.py [PROGRAM MODEL]

To compare with NeuralAmpModelerCore, give its built `benchmodel_bufsize` as PROGRAM, and its
`wavenet_a1_standard.nam` as MODEL. That program uses the approximate tanh. Both sides report the
mean time of a block over two seconds of audio. They take turns, and each one's best round counts.
"""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import glowbridge
from glowbridge.runtime.streams import run_signal

RATE = 48_000
DILATIONS = [2**power for power in range(10)]
STACKS = [(1, 16, 8), (16, 8, 1)]  # the channels of each one's input, layers and head
NEEDED_BYTES = 4 * 2 * sum(DILATIONS) * sum(channels for _, channels, _ in STACKS)
TOLERANCE = 1e-5  # relative to the largest sample
ROUNDS = 9
PROGRAM = r"""
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include "net.hpp"

static net_bundle::Storage storage;

// Takes the block's length, and prints the microseconds of a step. The first lap only warms up.
int main(int, char **argv) {
  net_bundle::Model model(storage);
  const int block = std::atoi(argv[1]), steps = 2 * 48000 / block;
  for (int i = 0; i < block; ++i) model.audio()[i] = 0.5f * std::sin(0.1f * i);
  std::chrono::duration<double, std::micro> time{};
  for (int lap = 0; lap < 2; ++lap) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step) {
      if (model.step(block) != GLOW_SUCCESS) return 1;
    }
    time = std::chrono::steady_clock::now() - start;
  }
  std::printf("%f\n", time.count() / steps);
}
"""


class Stack(nn.Module):
    def __init__(self, inputs: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(inputs, channels, 1, bias=False)
        self.dilated = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, dilation=d) for d in DILATIONS
        )
        self.mixins = nn.ModuleList(nn.Conv1d(1, channels, 1, bias=False) for _ in DILATIONS)
        self.residuals = nn.ModuleList(nn.Conv1d(channels, channels, 1) for _ in DILATIONS)
        self.head = nn.Conv1d(channels, outputs, 1, bias=outputs == 1)

    def forward(
        self, x: torch.Tensor, audio: torch.Tensor, skips: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.first(x)
        layers = zip(DILATIONS, self.dilated, self.mixins, self.residuals, strict=True)
        for dilation, dilated, mixin, residual in layers:
            z = torch.tanh(dilated(functional.pad(x, (2 * dilation, 0))) + mixin(audio))
            skips = z if skips is None else skips + z
            x = x + residual(z)
        return x, self.head(skips)


class WaveNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(itertools.starmap(Stack, STACKS))

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        x, skips = self.stacks[0](audio, audio, None)
        return 0.02 * torch.as_tensor(self.stacks[1](x, audio, skips)[1])


def _compile(model: WaveNet, block: int, folder: Path) -> glowbridge.Bundle:
    """Compile a bundle for this largest block, and the program that times it."""
    example = torch.zeros(1, 1, block)
    bundle = glowbridge.compile(model, example, stream={"audio": -1}, output=folder, name="net")
    (folder / "main.cpp").write_text(PROGRAM)
    sources = ["main.cpp", "net.cpp", "net.weights.cpp", "net.o"]
    subprocess.run(["c++", "-std=c++17", "-O2", *sources, "-o", "time"], cwd=folder, check=True)
    return bundle


def _check_results(model: WaveNet, bundle: glowbridge.Bundle) -> None:
    random = np.random.default_rng(0)
    audio = random.uniform(-0.5, 0.5, (1, 1, 10 * RATE)).astype(np.float32)
    with torch.no_grad():
        wanted = model(torch.from_numpy(audio)).numpy()
    blocks = itertools.cycle(random.permutation(np.arange(1, 257)).tolist())
    (actual,) = run_signal(bundle, {"audio": audio}, blocks).values()
    error = np.abs(actual - wanted).max() / np.abs(wanted).max()
    print(f"ten seconds in blocks of 1 to 256: relative error {error:.1e} against PyTorch")
    size = bundle.manifest.memory.mutable
    print(f"mutable region: {size:,} bytes, {size / NEEDED_BYTES:.3f} times the history needed")
    if not error <= TOLERANCE:
        sys.exit("the results differ")


def _ours(folder: Path, block: int) -> float:
    return float(subprocess.check_output([folder / "time", str(block)]))


def _theirs(program: str, model: str, block: int) -> float:
    """The program prints the block's length, and the microseconds for two seconds of audio."""
    printed = subprocess.check_output([program, model, str(block), "1"], text=True)
    return float(printed.split(",")[-1]) / (2 * RATE // block)


def _best(timers: Mapping[str, Callable[[], float]]) -> list[float]:
    rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    for title, time in zip(timers, times, strict=True):
        print(f"{title}: {time:.1f} µs")
    return times


def main(peer: list[str]) -> None:
    torch.manual_seed(0)
    model = WaveNet().eval()
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "64"), Path(name, "256")
        _check_results(model, _compile(model, 256, large))
        short, full = _best({f"block {n} of 256": partial(_ours, large, n) for n in (16, 256)})
        print(f"a full block takes {full / short:.1f} times as long as one of 16")

        _compile(model, 64, small)
        timers = {"block 64 of 64": partial(_ours, small, 64)}
        if peer:
            timers["NeuralAmpModelerCore, block 64"] = partial(_theirs, peer[0], peer[1], 64)
        ours, *theirs = _best(timers)
        if theirs:
            print(f"glowbridge is {theirs[0] / ours:.2f} times as fast")


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit(__doc__)
    main(sys.argv[1:])

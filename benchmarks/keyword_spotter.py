"""Trains a keyword spotter on raw audio, and prints what quantizing it costs on a microcontroller.

    python benchmarks/keyword_spotter.py [--front-end NAME ...] [--target CPU] [--keep DIR]

The "words" are synthetic gliding tones of any loudness, in one second at 16 kHz. The agreement is
with the float model in ONNX Runtime, on clips that neither training nor calibration has seen.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import glowbridge

RATE, SIZE, BANDS, WORDS = 16000, 512, 40, 8
FRONT_ENDS = ("log-mel", "mfcc", "convolutions")


def clips(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns (count, 1, samples) of audio, and the word in each clip."""
    random, time = np.random.default_rng(seed), np.arange(RATE, dtype=np.float32) / RATE
    words = random.integers(WORDS, size=count)

    def each(low: float, high: float) -> np.ndarray:
        return random.uniform(low, high, (count, 1)).astype(np.float32)

    pitch = 300 * 1.7 ** (words[:, None] // 2) * each(0.85, 1.15)
    glide, since = np.where(words[:, None] % 2, 0.5, -0.5), time - each(0.35, 0.65)
    phase = (2 * np.pi * pitch * (since + glide * since**2)).astype(np.float32)
    voice = (np.sin(phase) + 0.4 * np.sin(2 * phase)) * np.exp(-np.square(since / 0.15))
    noise = random.standard_normal((count, RATE), np.float32) * 10 ** each(-2.5, -1)
    return (0.5 * 10 ** each(-2, 0) * (voice + noise))[:, None], words


class FrontEnd(nn.Module):
    """Makes (batch, 1, frames, features) of (batch, samples), in one of three common ways."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        mels = 1127 * torch.log1p(torch.linspace(0, RATE / 2, SIZE // 2 + 1) / 700)
        edges = torch.linspace(0, float(mels[-1]), BANDS + 2)
        self.filters = nn.Buffer((1 - (mels[:, None] - edges[1:-1]).abs() / edges[1]).relu())
        self.window = nn.Buffer(torch.hann_window(SIZE))
        cosines = torch.cos(
            torch.pi / BANDS * torch.outer(torch.arange(BANDS) + 0.5, torch.arange(13))
        )
        self.cosines = nn.Buffer(cosines * (2 / BANDS) ** 0.5)
        waves = torch.fft.rfft(torch.eye(SIZE, dtype=torch.float64)).T[:, None] * self.window
        self.real, self.imaginary = nn.Buffer(waves.real.float()), nn.Buffer(waves.imag.float())

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        if self.kind == "convolutions":
            parts = (self.real, self.imaginary)
            real, imaginary = (torch.conv1d(audio[:, None], x, stride=320) for x in parts)
            bands = self.filters.T @ (real**2 + imaginary**2)
            return torch.log(bands + 1e-6).transpose(1, 2)[:, None]
        spectrum = torch.stft(audio, SIZE, 160, window=self.window, return_complex=True)
        bands = spectrum.abs().pow(2).transpose(1, 2) @ self.filters
        if self.kind == "log-mel":
            return torch.log(bands + 1e-6)[:, None]
        decibels = 10 * torch.log10(bands.clamp(min=1e-10))
        return (torch.maximum(decibels, decibels.amax((1, 2), True) - 80) @ self.cosines)[:, None]


def train(kind: str) -> nn.Module:
    torch.manual_seed(0)
    front, (audio, words) = FrontEnd(kind), clips(512, seed=0)
    features, labels = front(torch.from_numpy(audio[:, 0])), torch.from_numpy(words)
    layers: list[nn.Module] = [nn.BatchNorm2d(1)]
    for before, after in ((1, 16), (16, 24), (24, 32)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d((1, None)), nn.Flatten(), nn.LazyLinear(WORDS)]
    body = nn.Sequential(*layers)
    body(features[:2])
    optimizer = torch.optim.Adam(body.parameters(), 0.01)
    for batch in torch.randint(len(labels), (120, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(body(features[batch]), labels[batch]).backward()
        optimizer.step()
    return nn.Sequential(front, body).eval()


def measure(model: Path, target: str) -> None:
    (audio, words), session = clips(1000, seed=2), onnxruntime.InferenceSession(model)
    expected = np.array([session.run(None, {"audio": x})[0].argmax() for x in audio])
    int8 = {"quantize": "int8", "calibration": clips(200, seed=1)[0]}
    forms = {
        "plain `int8`": int8 | {"accept_accuracy_loss": True},
        "`int8`": int8,
        "`int8`, `--int16-input`": int8 | {"int16_input": "audio"},
    }
    print(f"{model.stem}: the float model gets {np.mean(expected == words):.1%} right")
    for name, flags in forms.items():
        host = glowbridge.compile(model, verify=False, **flags)
        answers = [host.run({"audio": x}, convert=True)["scores"].argmax() for x in audio]
        bundle = glowbridge.compile(model, target=target, verify=False, **flags)
        [given], memory = bundle.manifest.inputs, bundle.manifest.memory
        clip = (audio[0] / (given.scale or 1)).astype(given.dtype)
        print(
            f"| {model.stem} | {name} | {np.mean(answers == expected):.1%} | {memory.ram:,} | "
            f"{memory.flash:,} | {bundle._count_instructions({'audio': clip}):,} |"
        )


def export(kind: str, model: Path) -> None:
    names = {"input_names": ["audio"], "output_names": ["scores"]}
    example = (torch.zeros(1, RATE),)
    torch.onnx.export(train(kind), example, model, external_data=False, verbose=False, **names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--front-end", nargs="+", choices=FRONT_ENDS, default=FRONT_ENDS)
    parser.add_argument("--target", default="cortex-m4")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the trained models")
    arguments = parser.parse_args()
    print("| front end | form | agreement | RAM | flash | instructions |")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in arguments.front_end:
            if not (model := Path(arguments.keep or scratch, f"{kind}.onnx")).exists():
                export(kind, model)
            measure(model, arguments.target)


if __name__ == "__main__":
    main()

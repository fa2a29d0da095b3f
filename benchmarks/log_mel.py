"""Prints what a log-mel front end (49 frames of 512 samples, 40 bands) costs on an emulated CPU.

    python benchmarks/log_mel.py [--target CPU ...] [--optimize speed|size]

The count is of one run on seeded noise. Instructions are not cycles.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

import glowbridge

SAMPLES = 48 * 320 + 512
MODEL = f"""
<ir_version: 10, opset_import: ["": 21]>
log_mel (float[1, {SAMPLES}, 1] audio) => (float[1, 49, 40] bands)
<int64 hop = {{320}}, int64 size = {{512}}, int64 count = {{40}}, int64 rate = {{16000}},
 float low = {{20}}, float high = {{8000}}, float floor = {{0.000001}}, int64[1] parts = {{3}}>
{{
    window = HannWindow(size)
    filters = MelWeightMatrix(count, size, rate, low, high)
    bins = STFT(audio, hop, window)
    power = ReduceSumSquare<keepdims=0>(bins, parts)
    energies = MatMul(power, filters)
    floored = Add(energies, floor)
    bands = Log(floored)
}}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", default=["cortex-m4"])
    parser.add_argument("--optimize", choices=["speed", "size"])
    arguments = parser.parse_args()
    audio = np.random.default_rng(0).standard_normal((1, SAMPLES, 1)).astype(np.float32)
    for target in arguments.target:
        with tempfile.TemporaryDirectory() as folder:
            model, output = Path(folder, "log_mel.onnx"), Path(folder, "bundle")
            onnx.save(onnx.parser.parse_model(MODEL), model)
            bundle = glowbridge.compile(
                model, output=output, target=target, optimize=arguments.optimize
            )
        memory, instructions = bundle.manifest.memory, bundle._count_instructions({"audio": audio})
        print(
            f"{target}: {instructions:,} instructions, {memory.code:,} bytes of code, "
            f"{memory.flash:,} of flash, {memory.activations:,} of activations"
        )


if __name__ == "__main__":
    main()

"""Counts a wake-word model's instructions on a Cortex-M4, for a whole window and for one hop.

python benchmarks/wake_word.py sww_int8.onnx

The model is MLPerf Tiny's streaming wake word, which takes 30 frames of 40 bands in int8. This puts
a log-mel front end of its sizes before it, so both bundles take samples. Both are verified.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import compose, numpy_helper, parser

from glowbridge.options import parse_build_options, parse_model_options
from glowbridge.pipeline import compile_model

_RATE, _SIZE, _HOP, _FRAMES, _BANDS = 16000, 1024, 512, 30, 40
_WINDOW = _SIZE + (_FRAMES - 1) * _HOP


def _mel_filters() -> np.ndarray:
    mels = 1127 * np.log1p(np.linspace(0, _RATE / 2, _SIZE // 2 + 1) / 700)
    edges = np.linspace(0, mels[-1], _BANDS + 2)
    return np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / edges[1], 0)


def _with_front_end(model: onnx.ModelProto) -> onnx.ModelProto:
    features = model.graph.input[0].name
    reader = next(
        node
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
        and not any(tensor.name == node.input[0] for tensor in model.graph.initializer)
    )
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    front = parser.parse_model(f"""
        <ir_version: {model.ir_version}, opset_import: ["": 17]>
        front (float[1, {_WINDOW}] audio) => (int8[1, {_FRAMES}, 1, {_BANDS}] features)
        <int64 hop = {{{_HOP}}}, int64[1] last = {{-1}}, int64[1] third = {{2}},
         float least = {{1e-6}}, float gain = {{0.04}}, float offset = {{0.6}}> {{
            samples = Unsqueeze(audio, last)
            spectrum = STFT(samples, hop, window)
            squares = Mul(spectrum, spectrum)
            power = ReduceSum <keepdims = 0> (squares, last)
            bands = MatMul(power, filters)
            floored = Add(bands, least)
            logs = Log(floored)
            scaled = Mul(logs, gain)
            shifted = Add(scaled, offset)
            image = Unsqueeze(shifted, third)
            features = QuantizeLinear(image, scale, zero)
        }}""")
    constants = {
        "window": np.hamming(_SIZE).astype(np.float32),
        "filters": (_mel_filters() / _SIZE).astype(np.float32),
        "scale": stored[reader.input[1]],
        "zero": stored[reader.input[2]],
    }
    front.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in constants.items())
    return compose.merge_models(front, model, [("features", features)])


def _instructions(model: onnx.ModelProto, **flags: object) -> int:
    build = parse_build_options(name="wake", target="cortex-m4")
    with tempfile.TemporaryDirectory() as folder:
        made = compile_model(model, None, Path(folder), parse_model_options(**flags), build)
    verification, memory = made.verification, made.manifest.memory
    print(verification.summary)
    if verification.status != "passed" or not verification.emulated:
        sys.exit(1)
    count = verification.emulated.instructions or 0
    print(f"  {count:,} instructions, {memory.ram:,} bytes of RAM, {memory.flash:,} of flash")
    return count


def main() -> None:
    model = _with_front_end(onnx.load(sys.argv[1]))
    print(f"the whole window of {_WINDOW:,} samples")
    whole = _instructions(model)
    print(f"one hop of {_HOP}")
    hop = _instructions(model, shape=f"audio=1x{_HOP}", stream="audio=-1", window=_WINDOW)
    print(f"a hop takes {hop / whole:.1%} of the window's instructions")


if __name__ == "__main__":
    main()

"""Prints what a frame of a GRU denoiser costs on microcontrollers, in float and in integers.

    python benchmarks/denoiser.py [--target CPU ...] [--frames N]

The network has RNNoise's layers and 87,503 seeded weights. The signal-to-noise ratio is that of its
gains against the float model in ONNX Runtime, over a stream that calibration has not seen.
"""

import argparse
import tempfile

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import glowbridge

FEATURES = 42


def denoiser(frames: int | str = 1) -> onnx.ModelProto:
    random, nodes, weights = np.random.default_rng(0), [], []

    def constant(array: np.ndarray) -> str:
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def noise(deviation: float, *shape: int) -> str:
        return constant(random.normal(0, deviation, shape).astype(np.float32))

    def node(operator: str, *operands: str, name: str = "", **attributes: object) -> str:
        name = name or f"{operator.lower()}{len(nodes)}"
        nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
        return name

    def dense(x: str, inputs: int, outputs: int, activation: str, name: str = "") -> str:
        product = node("MatMul", x, noise(2 * inputs**-0.5, inputs, outputs))
        return node(activation, node("Add", product, noise(0.3, outputs)), name=name)

    def gru(parts: list[str], inputs: int, hidden: int) -> str:
        x = node("Concat", *parts, axis=2)
        matrices = [noise(n**-0.5, 1, 3 * hidden, n) for n in (inputs, hidden)]
        y = node("GRU", x, *matrices, noise(0.3, 1, 6 * hidden), hidden_size=hidden)
        return node("Squeeze", y, constant(np.array([1])))

    embedded = dense("features", FEATURES, 24, "Tanh")
    voice = gru([embedded], 24, 24)
    background = gru([embedded, voice, "features"], 90, 48)
    dense(gru([voice, background, "features"], 114, 96), 96, 22, "Sigmoid", "gains")
    dense(voice, 24, 1, "Sigmoid", "voice")
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [frames, 1, size])
        for name, size in (("features", FEATURES), ("gains", 22), ("voice", 1))
    ]
    graph = helper.make_graph(nodes, "denoiser", ports[:1], ports[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def features(frames: int, seed: int) -> np.ndarray:
    """Returns a stream of (frames, 1, 1, features), in which neighbouring frames are alike."""
    white = np.random.default_rng(seed).normal(0, 1, (frames + 3, 1, 1, FEATURES))
    return (sum(white[lag : lag + frames] for lag in range(4)) / 2).astype(np.float32)


def decibels(bundle: glowbridge.Bundle, stream: np.ndarray) -> list[float]:
    """Returns the gains' signal-to-noise ratio over the whole stream, and over its last tenth."""
    session = onnxruntime.InferenceSession(denoiser("frames").SerializeToString())
    [expected] = session.run(["gains"], {"features": stream[:, 0]})
    tensors = {x.name: x for x in (*bundle.manifest.inputs, *bundle.manifest.outputs)}
    given, made = tensors["features"], tensors["gains"]
    if given.scale:
        stream = np.rint(stream / given.scale + given.zero_point).clip(-128, 127).astype(np.int8)
    bundle.reset()
    actual = np.concatenate([bundle.step({"features": frame})["gains"] for frame in stream])
    errors = (
        (actual.astype(float) - made.zero_point) * made.scale if made.scale else actual
    ) - expected
    parts = slice(None), slice(-len(stream) // 10, None)
    return [10 * np.log10(np.square(expected[p]).sum() / np.square(errors[p]).sum()) for p in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", default=["cortex-m4", "cortex-m0plus"])
    parser.add_argument("--frames", type=int, default=10_000)
    arguments = parser.parse_args()
    int8 = {"quantize": "int8", "calibration": {"features": features(500, seed=1)}}
    forms = {"float": {}, "`int8`": int8, "`int8`, `--int8-io`": int8 | {"int8_io": True}}

    def build(target: str, flags: dict[str, object]) -> glowbridge.Bundle:
        with tempfile.TemporaryDirectory() as folder:
            return glowbridge.compile(
                denoiser(), None, folder, target=target, verify=False, **flags
            )

    print("| form | target | instructions a frame | flash | RAM | library calls |")
    print("| --- | --- | ---: | ---: | ---: | --- |")
    for target in arguments.target:
        for name, flags in forms.items():
            bundle = build(target, flags)
            [tensor] = (x for x in bundle.manifest.inputs if x.name == "features")
            frame = features(1, seed=2)[0] * (30 if tensor.scale else 1)
            count = bundle._count_instructions({"features": frame.astype(tensor.dtype)})
            memory, calls = bundle.manifest.memory, " ".join(bundle.manifest.library_calls or ())
            print(
                f"| {name} | {target} | {count:,} | {memory.flash:,} | {memory.ram:,} | {calls} |"
            )
    for name, flags in [*forms.items()][1:]:
        whole, end = decibels(build("host", flags), features(arguments.frames, seed=2))
        print(f"{name}: {whole:.1f} dB over {arguments.frames:,} frames, {end:.1f} dB at the end")


if __name__ == "__main__":
    main()

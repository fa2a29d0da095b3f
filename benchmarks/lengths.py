"""Times bundles with a run-time length against bundles that are compiled for that very length.

python benchmarks/lengths.py [minilm] [float] [int8]

`float` and `int8` are chains of matrix products, whose 140 MB and 70 MB of weights leave the cache.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import glowbridge
from glowbridge.core.arrays import Array

_WIDTH, _HIDDEN = 576, 1536
_SECONDS = 2  # for each length


def _compare(
    compile_for: Callable[[int | str, Path], glowbridge.Bundle],
    inputs: Callable[[int], dict[str, Array]],
    lengths: Sequence[int],
) -> None:
    print("length  fixed ms  open ms  ratio")
    with tempfile.TemporaryDirectory() as folder:
        shared = compile_for(f"1..{max(lengths)}", Path(folder, "open"))
        for length in lengths:
            bundles, feeds = (
                (compile_for(length, Path(folder, str(length))), shared),
                inputs(length),
            )
            best, end = [np.inf, np.inf], time.perf_counter() + _SECONDS
            while time.perf_counter() < end:
                for index, bundle in enumerate(bundles):
                    start = time.perf_counter()
                    bundle.run(feeds)
                    best[index] = min(best[index], time.perf_counter() - start)
            print(f"{length:6} {1e3 * best[0]:9.2f} {1e3 * best[1]:8.2f} {best[1] / best[0]:6.2f}")


def _minilm() -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    def compile_for(length: int | str, output: Path) -> glowbridge.Bundle:
        dim = {"batch_size": 1, "sequence_length": length}
        return glowbridge.compile(path, output=output, name="net", dim=dim, verify=False)

    def inputs(length: int) -> dict[str, Array]:
        ones = np.ones((1, length), np.int64)
        return {
            "input_ids": 999 + ones.cumsum(1),
            "attention_mask": ones,
            "token_type_ids": 0 * ones,
        }

    _compare(compile_for, inputs, [8, 13, 32, 128, 256])


def _products(blocks: int, quantize: str | None) -> None:
    random, nodes, weights = np.random.default_rng(0), [], []
    for index, shape in enumerate([(_WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)] * blocks):
        content = random.standard_normal(shape, np.float32) * np.float32(shape[0] ** -0.5)
        weights.append(numpy_helper.from_array(content, f"w{index}"))
        nodes.append(helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"x{index + 1}"]))
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("rows", _WIDTH))
        for name in ("x0", f"x{len(nodes)}")
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def compile_for(rows: int | str, output: Path) -> glowbridge.Bundle:
        return glowbridge.compile(
            model, output=output, name="net", dim={"rows": rows}, quantize=quantize, verify=False
        )

    _compare(compile_for, lambda rows: {"x0": np.ones((rows, _WIDTH), np.float32)}, [1, 4, 64])


CASES: dict[str, Callable[[], None]] = {
    "minilm": _minilm,
    "float": lambda: _products(20, None),
    "int8": lambda: _products(40, "weights"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(name)
        CASES[name]()

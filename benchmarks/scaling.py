"""Measures the CPU time and peak memory of `glowbridge compile` on small and large models.

python benchmarks/scaling.py [CASE ...]
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_NODES_PER_BLOCK = 4
_LARGE_WIDTH = 1581  # a square matrix of 10 MB


def _stack(widths: list[int]) -> onnx.ModelProto:
    """Build a chain of MatMul, Add, Tanh and Mul blocks, from each width to the next."""
    random = np.random.default_rng(0)
    nodes, weights, x = [], [], "x"
    for index, (rows, columns) in enumerate(itertools.pairwise(widths)):
        for operator, shape, size in (
            ("MatMul", (rows, columns), rows**-0.5),
            ("Add", (columns,), 0.1),
            ("Tanh", None, 0),
            ("Mul", (columns,), 1),
        ):
            name, operands = f"{operator}{index}", [x]
            if shape:
                content = np.float32(size) * random.standard_normal(shape, np.float32)
                weights.append(numpy_helper.from_array(content, f"{name}.weight"))
                operands.append(weights[-1].name)
            nodes.append(helper.make_node(operator, operands, [name], name))
            x = name
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, width))
        for name, width in (("x", widths[0]), (x, widths[-1]))
    )
    graph = helper.make_graph(nodes, "stack", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _alike(nodes: int) -> onnx.ModelProto:
    return _stack([32] * (nodes // _NODES_PER_BLOCK + 1))


def _varied(nodes: int) -> onnx.ModelProto:
    return _stack(np.random.default_rng(0).integers(8, 96, nodes // _NODES_PER_BLOCK + 1).tolist())


def _heavy(megabytes: int) -> onnx.ModelProto:
    return _stack([_LARGE_WIDTH] * (megabytes // 10 + 1))


_CASES: dict[str, tuple[Callable[[int], onnx.ModelProto], str, tuple[int, int]]] = {
    "alike": (_alike, "nodes, in layers of one shape", (500, 5000)),
    "varied": (_varied, "nodes, in layers of varied shapes", (500, 5000)),
    "weights": (_heavy, "MB of weights", (50, 500)),
}


def _save(make: Callable[[], onnx.ModelProto], path: Path) -> None:
    onnx.save(make(), path)


def _measure(make: Callable[[], onnx.ModelProto]) -> tuple[float, float]:
    """The CPU seconds and peak megabytes of one compile, with its C++ compiler and verification."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        # Another process builds the model, because a child's peak memory starts from its parent's.
        maker = multiprocessing.Process(target=_save, args=(make, model))
        maker.start()
        maker.join()
        command = [sys.executable, "-m", "glowbridge", "compile", str(model), "-o", folder]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("the model did not compile")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    chosen = sys.argv[1:] or list(_CASES)
    if not _CASES.keys() >= set(chosen):
        raise SystemExit(f"the cases are {', '.join(_CASES)}")
    print("| model | CPU seconds | peak memory, MB |\n| --- | --- | --- |")
    for make, unit, sizes in map(_CASES.__getitem__, chosen):
        for size in sizes:
            seconds, megabytes = _measure(partial(make, size))
            print(f"| {size:,} {unit} | {seconds:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()

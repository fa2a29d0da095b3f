"""Small models for testing bundles, and ways to build programs against them."""

import json
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH = 11, 4
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-pedantic", "-Werror"]
AWKWARD_NAMES = [
    ("a/b:0", "a.b:0"),
    ("0", "class"),
    ("*/", "??/"),
    ("ends\\", "two\nlines"),
    ("größe", "出力"),
    ("MEM_ALIGN", "run"),
    ("errno", "linux"),
    ("self", "NET_self"),
    ("__LINE__", "size_t"),
    ("net", 'say "%s" {}'),
    ("uint8_t", "glowbridge"),
    ("mapping", "Model"),
]


def _model(nodes, inputs, outputs, constants):
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def token_model(seed=0, length=1):
    """An embedding and an LSTM that starts from a learned h and a zero c."""
    random = np.random.default_rng(seed)
    shapes = {
        "table": (VOCABULARY, WIDTH),
        "w": (1, 4 * WIDTH, WIDTH),
        "r": (1, 4 * WIDTH, WIDTH),
        "h": (1, 1, WIDTH),
    }
    nodes = [
        helper.make_node("Gather", ["table", "token"], ["x"], name="embed"),
        helper.make_node("LSTM", ["x", "w", "r", "", "", "h"], ["y"], hidden_size=WIDTH),
    ]
    return _model(
        nodes,
        [helper.make_tensor_value_info("token", TensorProto.INT64, [length, 1])],
        [_floats("y", [length, 1, 1, WIDTH])],
        {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()},
    )


def token_stream(tokens, seed=0):
    """What ONNX Runtime gives for each token in one long run, as rows."""
    model = token_model(seed, len(tokens)).SerializeToString()
    feed = {"token": np.array(tokens, np.int64).reshape(-1, 1)}
    return onnxruntime.InferenceSession(model).run(None, feed)[0].reshape(-1, WIDTH)


def negating_model(names, shape=(2, 3)):
    """For each (input, output) pair of names, output = -input."""
    nodes = [helper.make_node("Neg", [source], [result]) for source, result in names]
    inputs, outputs = ([_floats(pair[side], shape) for pair in names] for side in (0, 1))
    return _model(nodes, inputs, outputs, {})


def program(name):
    """The path of a compiler; the test is skipped without it."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def shell(*command, cwd=None, env=None):
    """Run a command that must succeed, and return what it printed."""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def printed_rows(text):
    return np.array(text.split(), np.float32).reshape(-1, WIDTH)


def contents(folder):
    """Everything under a folder, for telling whether it changed."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def edit_manifest(folder, change):
    fields = json.loads((folder / "net.json").read_text())
    change(fields)
    (folder / "net.json").write_text(json.dumps(fields))

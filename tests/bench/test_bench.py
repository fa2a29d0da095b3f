"""Tests `glowbridge bench`: its report, its peers and its counts of work."""

import json
import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from support import small_models
from support.graphs import parse
from support.small_models import model_of, node, random_weights
from typer.testing import CliRunner

import glowbridge
from glowbridge.cli.commands import app
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions
from glowbridge.tools.bench import timers
from glowbridge.tools.bench.workload import Workload, model_workload

needs_litert = pytest.mark.skipif(not find_spec("ai_edge_litert"), reason="needs LiteRT")
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
MODEL_COMPILER = os.environ.get("GLOW_MODEL_COMPILER")
WEIGHTS = random_weights(w=(4, 3))["w"]


@pytest.fixture(autouse=True)
def _few_turns(monkeypatch):
    monkeypatch.setattr(timers, "TURNS", 2)
    monkeypatch.delenv("GLOW_MODEL_COMPILER", raising=False)


def bench(*arguments, status=0):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report_of(*arguments):
    return json.loads(bench(*arguments, "--json").stdout)


def peer_names(report):
    return [peer["name"].rpartition(" ")[0] for peer in report["peers"]]


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    nodes = [node("MatMul", ["x", "w"], ["y"], "[bold]product")]
    model = model_of(nodes, {"x": [1, 4]}, {"y": [1, 3]}, {"w": WEIGHTS})
    return glowbridge.compile(model, output=tmp_path_factory.mktemp("product"), verify=False).path


def tflite_product(path, weights):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as s

    shapes = ([1, len(weights)], weights.T.shape, [1, 3])
    tensors = [s.TensorT(shape=list(shape), buffer=int(i == 1)) for i, shape in enumerate(shapes)]
    graph = s.SubGraphT(tensors, [0], [2], [s.OperatorT(0, [0, 1, -1], [2])])
    code = s.BuiltinOperator.FULLY_CONNECTED
    buffers = [s.BufferT(), s.BufferT(np.frombuffer(weights.T.tobytes(), np.uint8))]
    model = s.ModelT(3, [s.OperatorCodeT(code, builtinCode=code)], [graph], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def test_layers_lists_the_bundles_calls_and_leaves_it_alone(tmp_path):
    bundle = glowbridge.compile(small_models.classifier(), output=tmp_path, verify=False)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    report = report_of(tmp_path, "--layers")
    calls, floor, peaks = (report["layers"][key] for key in ("calls", "floor", "peaks"))

    assert [tuple(c["layers"]) for c in calls] == [c.layers for c in bundle.manifest.plan.calls]
    assert sum(call["share"] for call in calls) == pytest.approx(1)
    assert floor["multiply_adds"] == 12 * 12 * 6 * 27 + 5 * 5 * 8 * 54 + 8 * 5
    assert floor["seconds"] == pytest.approx(
        max(
            floor["multiply_adds"] / peaks["float_multiply_adds"],
            floor["weights"] / peaks["weight_bytes"],
        )
    )
    assert report["notes"] == []
    assert {path: path.read_bytes() for path in before} == before


def test_the_table_shows_layer_names_as_text(product):
    printed = bench(product, "--layers").stdout
    assert "[bold]product" in printed and "With 12 multiply-adds and 48 bytes" in printed


def test_a_model_that_branches_has_no_floor(tmp_path):
    model = parse("""g (bool c, float[4] x) => (y) <float two = {2.0}> {
        d = Mul(x, two)
        y = If(c) <
            then_branch = a () => (float[4] p) { p = Exp(d) },
            else_branch = b () => (float[4] q) { q = Neg(d) }
        >
    }""")
    glowbridge.compile(model, output=tmp_path, verify=False)
    printed = bench(tmp_path, "--layers").stdout
    assert "branch" in printed and "model's floor" not in printed


def test_a_dynamically_quantized_product_is_held_to_the_int8_peak(tmp_path):
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("MatMulInteger", ["q", "w", "zero"], ["y"]),
    ]
    weights = {"w": np.ones((64, 64), np.int8)}
    model = model_of(nodes, {"x": [64, 64]}, {"y": ([64, 64], "int32")}, weights)
    glowbridge.compile(model, output=tmp_path, verify=False)
    floors = [call["floor"] for call in report_of(tmp_path, "--layers")["layers"]["calls"]]
    [product] = [floor for floor in floors if floor["multiply_adds"]]
    assert product["bound_by"] != "float arithmetic"


def test_layers_of_an_unrolled_bundle_come_with_a_note(tmp_path):
    glowbridge.compile(small_models.recurrent(), output=tmp_path, verify=False, unroll=True)
    assert any("--unroll" in note for note in report_of(tmp_path, "--layers")["notes"])


def test_layers_of_another_cpus_bundle_are_refused(tmp_path):
    glowbridge.compile(small_models.dense(), output=tmp_path, verify=False, target="cortex-m4")
    assert "emulator" in bench(tmp_path, "--layers", status=1).stderr


@pytest.mark.glow
@pytest.mark.skipif(not MODEL_COMPILER, reason="needs Glow's model-compiler")
def test_layers_of_glows_bundle_are_refused(tmp_path):
    model = small_models.dense()
    glowbridge.compile(model, output=tmp_path, verify=False, model_compiler=MODEL_COMPILER)
    assert "--backend builtin" in bench(tmp_path, "--layers", status=1).stderr


def test_a_models_work_counts_rows_looked_up_and_shared_weights_once():
    weights = random_weights(table=(100, 8), w=(8, 8))
    weights |= {"q": np.ones((8, 2), np.int8), "scale": np.float32(0.1)}
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("MatMul", ["rows", "w"], ["once"]),
        node("MatMul", ["once", "w"], ["twice"]),
        node("QuantizeLinear", ["twice", "scale"], ["bytes"]),
        node("DequantizeLinear", ["bytes", "scale"], ["a"]),
        node("DequantizeLinear", ["q", "scale"], ["b"]),
        node("MatMul", ["a", "b"], ["y"]),
    ]
    model = model_of(nodes, {"ids": ([3], "int64")}, {"y": [3, 2]}, weights)
    work = model_workload(normalize(model, ModelOptions()), {})
    assert work == Workload(2 * 3 * 64, 3 * 16, weights=4 * (3 * 8 + 64 + 1) + 16)


@needs_litert
def test_litert_is_a_peer_when_its_file_computes_the_same(product, tmp_path):
    report = report_of(product, "--tflite", tflite_product(tmp_path / "same.tflite", WEIGHTS))
    assert "LiteRT" in peer_names(report) and report["notes"] == []
    for peer in report["peers"]:
        assert peer["speedup"] == pytest.approx(peer["seconds"] / report["seconds"])


@needs_litert
@pytest.mark.parametrize("weights", [-WEIGHTS, WEIGHTS[:2], None], ids=["wrong", "shape", "junk"])
def test_a_peer_that_is_wrong_or_refuses_is_a_note(product, tmp_path, weights):
    path = tmp_path / "other.tflite"
    path.write_text("junk") if weights is None else tflite_product(path, weights)
    report = report_of(product, "--tflite", path)
    [note] = report["notes"]
    assert "LiteRT" not in peer_names(report) and "left out" in note


@needs_openvino
def test_openvino_is_a_peer_and_its_telemetry_is_never_loaded(product):
    assert "OpenVINO" in peer_names(report_of(product))
    loaded = [name for name, module in sys.modules.items() if module and "openvino" in name]
    assert loaded and not [name for name in loaded if "telemetry" in name or ".ovc" in name]


def test_a_model_that_misstates_an_outputs_rank_is_timed(tmp_path):
    nodes = [node("Reshape", ["x", "shape"], ["y"])]
    model = model_of(nodes, {"x": [2, 3], "shape": ([3], "int64")}, {"y": [1, "n"]})
    model.graph.node.insert(0, node("Shape", ["like"], ["shape"]))
    model.graph.input[1].CopyFrom(model_of([], {"like": ["n", 1, 2]}, {}).graph.input[0])
    glowbridge.compile(model, output=tmp_path, verify=False, dim={"n": 3})
    assert peer_names(report_of(tmp_path))[0] == "ONNX Runtime"


def test_another_bundle_is_timed_if_it_has_the_same_inputs(product, tmp_path):
    *_, other = report_of(product, "--against", product)["peers"]
    assert (other["name"], other["seconds"] > 0) == (str(product), True)
    model = model_of([node("Neg", ["x"], ["y"], "neg")], {"x": [1, 5]}, {"y": [1, 5]}, {})
    glowbridge.compile(model, output=tmp_path, verify=False)
    assert "same inputs" in bench(product, "--against", tmp_path, status=2).output

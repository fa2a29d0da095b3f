"""Tests that right bundles of awkward models pass, and that the report says what was checked."""

import numpy as np
import onnx
import pytest
import torch
from support import small_models
from support.small_models import model_of, node, random_weights

from glowbridge.options import parse_build_options, parse_model_options
from glowbridge.pipeline import compile_model, verify_existing_bundle
from glowbridge.verify import budget
from glowbridge.verify.report import Check, OutputResult, Verification


@pytest.fixture
def verified(tmp_path):
    def compile_and_verify(model, examples=None, target="host", unroll=False, **flags):
        build = parse_build_options(
            name="net",
            target=target,
            optimize="speed",
            cc=None,
            unroll=unroll,
            weights_text=False,
            verify=True,
            pybind=False,
        )
        made = compile_model(model, examples, tmp_path, parse_model_options(**flags), build)
        return made.verification

    return compile_and_verify


def references(verification):
    return {check.name: check.reference for check in verification.checks}


@pytest.mark.parametrize("unroll", [False, True])
def test_lifted_state_is_streamed_against_the_original(verified, unroll):
    verification = verified(small_models.recurrent(), unroll=unroll)
    assert verification.status == "passed"
    short = {} if unroll else {"short steps": "ONNX Runtime on the original with its state exposed"}
    assert references(verification) == short | {
        "runs after reset": "ONNX Runtime on the model as given",
        "runs from random states": "ONNX Runtime on the original with its state exposed",
        "a stream of steps": "ONNX Runtime on the original with its state exposed",
        "steps against one long run": "ONNX Runtime on the model with its length left open",
    }
    assert verification.checks[-1].calls == 256


def test_a_length_that_a_layer_fixes_is_noted_plainly(verified):
    nodes = [
        node("GRU", ["x", "W", "R"], ["h"], hidden_size=2),
        node("Reshape", ["h", "shape"], ["y"]),
    ]
    weights = random_weights(W=(1, 6, 3), R=(1, 6, 2)) | {"shape": np.array([1, 1, 2])}
    verification = verified(model_of(nodes, {"x": [1, 1, 3]}, {"y": [1, 1, 2]}, weights))
    assert verification.status == "passed"
    assert verification.notes[-1].endswith("it is fixed to the length of one step")


def test_an_open_length_allows_one_long_run(verified):
    verification = verified(small_models.recurrent("GRU", steps="time"), dim="time=3")
    assert verification.status == "passed"
    assert verification.checks[-1].name == "steps against one long run"
    assert verification.checks[-1].outputs[0].compared == 256


def test_a_model_newer_than_onnx_runtime_is_relabelled(verified):
    model = small_models.dense()
    model.ir_version = onnx.IR_VERSION
    model.opset_import[0].version = onnx.defs.onnx_opset_version()
    verification = verified(model)
    assert verification.status == "passed"
    assert references(verification) == {"runs": "ONNX Runtime on the relabelled model"}
    assert "can't load the model as given" in verification.notes[0]


def test_a_constant_input_reaches_the_reference_again_later(verified, tmp_path):
    model = model_of([node("Mul", ["x", "gain"], ["y"])], {"x": [2], "gain": [1]}, {"y": [2]})
    assert verified(model, const="gain=2.5").status == "passed"
    assert verify_existing_bundle(tmp_path).status == "passed"


def test_a_sigmoid_near_zero_passes(verified):
    weights = random_weights(w=(4, 1), scale=2) | {"b": np.float32([-9])}
    nodes = [node("Gemm", ["x", "w", "b"], ["logit"]), node("Sigmoid", ["logit"], ["y"])]
    assert verified(model_of(nodes, {"x": [1, 4]}, {"y": [1, 1]}, weights)).status == "passed"


def test_a_model_for_positive_inputs_passes(verified):
    nodes = [node("Log", ["x"], ["log"]), node("MaxPool", ["log"], ["y"], kernel_shape=[2])]
    verification = verified(model_of(nodes, {"x": [1, 2, 8]}, {"y": [1, 2, 7]}))
    assert verification.status == "passed"


def test_an_output_that_is_never_finite_fails(verified, tmp_path):
    nodes = [node("Sub", ["x", "x"], ["zero"]), node("Div", ["zero", "zero"], ["y"])]
    verification = verified(model_of(nodes, {"x": [4]}, {"y": [4]}))
    assert verification.status == "failed"
    assert "not finite" in verification.reason and "--no-verify" in verification.reason
    assert not any(tmp_path.iterdir())


def test_an_output_that_is_finite_only_on_zeros_fails(verified):
    nodes = [node("Abs", ["x"], ["a"]), node("Neg", ["a"], ["n"]), node("Sqrt", ["n"], ["root"])]
    nodes.append(node("ReduceSum", ["root"], ["y"]))
    verification = verified(model_of(nodes, {"x": [64]}, {"y": [1]}))
    assert verification.status == "failed"
    assert "every input but the one of all zeros" in verification.reason


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
def test_a_model_for_far_larger_inputs_gets_them(verified, monkeypatch, target):
    monkeypatch.setattr(budget, "_ALL_CHECKS", 0)
    nodes = [node("Sub", ["hertz", "lowest"], ["above"]), node("Sqrt", ["above"], ["y"])]
    model = model_of(nodes, {"hertz": [2]}, {"y": [2]}, {"lowest": np.float32(4000)})
    assert verified(model, target=target).status == "passed"


def test_more_inputs_are_tried_when_the_first_few_show_nothing(verified, monkeypatch):
    monkeypatch.setattr(budget, "_BUDGET", 0)
    nodes = [node("Sub", ["pitch", "lowest"], ["above"]), node("Log", ["above"], ["y"])]
    model = model_of(nodes, {"pitch": []}, {"y": []}, {"lowest": np.float32(212)})
    verification = verified(model)
    assert (verification.status, verification.checks[0].calls) == ("passed", 64)


def test_no_usable_input_fails_until_there_is_an_example(verified, tmp_path):
    nodes = [node("Mul", ["i", "factor"], ["rows"]), node("Gather", ["table", "rows"], ["y"])]
    weights = random_weights(table=(3, 2)) | {"factor": np.int64(1000)}
    model = model_of(nodes, {"i": ([64], "int64")}, {"y": [64, 2]}, weights)
    verification = verified(model)
    assert verification.status == "failed" and not any(tmp_path.iterdir())
    assert "took none of the inputs" in verification.reason and "--no-verify" in verification.reason
    assert verified(model, {"i": np.zeros(64, np.int64)}).status == "passed"


def test_a_bundle_for_another_cpu_is_written_but_unverified(verified, tmp_path):
    other = "macos-arm64"
    assert verified(small_models.dense(), target=other).status == "unverified"
    assert (tmp_path / "net.o").exists()


def test_outputs_that_hide_errors_get_a_warning(verified):
    assert verified(small_models.classifier()).warnings == ()
    (warning,) = verified(small_models.classifier(lead=30)).warnings
    assert "'scores' is constant" in warning

    weights = random_weights(w=(4, 3), scale=1e12)
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Tanh", ["product"], ["y"])]
    (warning,) = verified(model_of(nodes, {"x": [1, 4]}, {"y": [1, 3]}, weights)).warnings
    assert "'y' is saturated" in warning


def test_state_is_exposed_in_an_unnamed_layer_beside_a_tensor_of_its_name(verified):
    nodes = [
        node("LSTM", ["x", "W", "R"], ["", "lstm_h"], hidden_size=8),
        node("Neg", ["lstm_h"], ["y"]),
    ]
    weights = random_weights(W=(1, 32, 3), R=(1, 32, 8))
    verification = verified(model_of(nodes, {"x": [2, 1, 3]}, {"y": [1, 1, 8]}, weights))
    assert verification.status == "passed"
    assert references(verification)["a stream of steps"].endswith("original with its state exposed")


def test_undeclared_state_is_verified_against_the_repaired_model(verified):
    model = small_models.recurrent(steps="time")
    model.graph.node[0].input.extend(["", "lstm_h", "lstm_c"])
    verification = verified(model, dim="time=2")
    assert verification.status == "passed"
    for check in ("runs after reset", "steps against one long run"):
        assert references(verification)[check] == "ONNX Runtime on the repaired model"
    assert "with its repairs" in verification.notes[0]


def test_a_model_that_loads_but_only_runs_once_repaired(verified):
    nodes = [node("Conv", ["x", "w"], ["y"], strides=[2])]
    model = model_of(nodes, {"x": None}, {"y": None}, random_weights(w=(2, 2, 3, 3)))
    verification = verified(model, shape="x=1x2x7x7")
    assert verification.status == "passed"
    assert references(verification) == {"runs": "ONNX Runtime on the repaired model"}


def test_given_inputs_that_show_nothing_are_blamed(verified, tmp_path):
    verified(model_of([node("Neg", ["x"], ["y"])], {"x": [4]}, {"y": [4]}))
    verification = verify_existing_bundle(tmp_path, inputs={"x": np.full(4, np.nan, np.float32)})
    assert verification.status == "failed"
    assert "look for NaN" in verification.reason


def test_a_stream_through_a_logarithm_is_verified_on_positive_inputs(verified):
    class Listener(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mel, self.gru = torch.rand(64, 16), torch.nn.GRU(16, 16)

        def forward(self, x):
            return self.gru(torch.log(x @ self.mel + 1e-6))[0]

    torch.manual_seed(0)
    assert verified(Listener(), torch.rand(1, 1, 64)).status == "passed"


def test_the_logarithm_of_a_subnormal_probability_is_noise(verified):
    class Scores(torch.nn.Conv1d):
        def forward(self, x):
            return torch.log(torch.softmax(super().forward(x) * 8, 1))

    torch.manual_seed(0)
    assert verified(Scores(8, 8, 3, padding=1), torch.randn(1, 8, 32)).status == "passed"


def test_integers_that_must_be_small_are_made_so(verified):
    nodes = [node("Cast", ["i"], ["wide"], to=7), node("Abs", ["wide"], ["rows"])]
    nodes.append(node("Gather", ["table", "rows"], ["y"]))
    model = model_of(nodes, {"i": ([64], "uint8")}, {"y": [64, 2]}, random_weights(table=(3, 2)))
    assert verified(model).status == "passed"


@pytest.mark.parametrize(
    ("name", "is_state", "is_located"),
    [("runs", False, False), ("runs", True, True), ("runs from random states", False, True)],
)
def test_the_summary_says_where_a_large_accepted_error_was(name, is_state, is_located):
    def check(name, error, is_state=False):
        counts = {"before_softmax": False, "compared": 1, "loosened": int(error > 1e-4)}
        result = OutputResult(name="y", error=error, is_state=is_state, **counts)
        return Check(name=name, reference="PyTorch", calls=1, outputs=(result,))

    checks = check("a stream of steps", 2e-6), check(name, 0.3, is_state)
    summary = Verification(status="passed", runner="the host", checks=checks).summary
    assert "largest relative error 3.0e-01" in summary
    place = f"(in 'y', in {name}; the results from real states are within 2.0e-06)"
    assert summary.endswith(place) == is_located
    checks = checks[0], check(f"before quantizing: {name}", 0.3, is_state)
    summary = Verification(status="passed", runner="the host", checks=checks).summary
    assert summary.endswith(place.replace(";", ", before quantizing;")) == is_located

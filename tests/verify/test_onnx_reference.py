"""Tests the cross-check with `onnx.reference`.

It must pass a right bundle where ONNX Runtime is inaccurate, and never pass a wrong one.
"""

import numpy as np
import pytest
import torch
from support import small_models
from support.embedded import compiled, every_kernel
from support.faults import edit_weights, plant, wrong_weight
from support.graphs import assert_close, noise, parse, run

import glowbridge
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.verify.references.onnx_reference import layers
from glowbridge.verify.references.onnx_reference.evaluator import Evaluator


def verified(model, folder):
    return compiled(model, folder, "host").verification


def small_resize():
    """ONNX Runtime copies an image whose size stays, though a scale of 1.2 moves the samples."""
    text = """g (float[1,2,4,4] x) => (float[1,3,4,4] y) {
        resized = Resize<mode="linear">(x, "", scales)
        y = Conv(resized, w)
    }"""
    return parse(text, scales=np.float32([1, 1, 1.2, 1.2]), w=noise(3, 2, 1, 1))


def test_a_right_resize_passes_and_the_reference_is_blamed(tmp_path):
    verification = verified(small_resize(), tmp_path)
    assert verification.status == "passed"
    assert "the reference was at fault" in verification.notes[-1]
    assert "was at fault" in verification.summary
    x, w = noise(1, 2, 4, 4), noise(3, 2, 1, 1)
    places = np.clip((np.arange(4) + 0.5) / 1.2 - 0.5, 0, 3)
    shares = np.maximum(1 - np.abs(places[:, None] - np.arange(4)), 0)
    expected = np.einsum("fc,ih,jw,chw->fij", w[..., 0, 0], shares, shares, x[0])
    np.testing.assert_allclose(glowbridge.load(tmp_path).run(x=x)["y"][0], expected, atol=1e-5)


def test_a_right_spectrogram_passes_and_equals_pytorch(tmp_path):
    text = """g (float[1,4000,1] x) => (float[1,23,201] y) {
        bins = STFT<onesided=1>(x, hop, window)
        power = ReduceSumSquare<axes=[3], keepdims=0>(bins)
        held = Add(power, floor)
        y = Log(held)
    }"""
    window = torch.hann_window(400)
    model = parse(text, hop=np.int64(160), window=window.numpy(), floor=np.float32(1e-6))
    assert verified(model, tmp_path).status == "passed"
    x = noise(1, 4000, 1)
    signal = torch.tensor(x[..., 0]).double()
    bins = torch.stft(signal, 400, 160, window=window.double(), center=False, return_complex=True)
    expected = torch.log(bins.abs() ** 2 + 1e-6).transpose(1, 2)
    np.testing.assert_allclose(glowbridge.load(tmp_path).run(x=x)["y"], expected, atol=1e-3)


def test_a_wrong_weight_fails_where_the_reference_is_off_too(tmp_path, monkeypatch):
    plant(monkeypatch, wrong_weight(np.random.default_rng(0)))
    verification = verified(small_resize(), tmp_path)
    assert verification.status == "failed" and not any(tmp_path.iterdir())


def test_a_failure_says_that_both_engines_agree(tmp_path, monkeypatch):
    plant(monkeypatch, wrong_weight(np.random.default_rng(0)))
    verification = verified(small_models.dense(), tmp_path)
    assert (verification.status, verification.fault.stage) == ("failed", "back end")
    assert any("onnx.reference" in note for note in verification.notes)


def test_a_fault_that_onnx_reference_shares_still_fails(tmp_path, monkeypatch):
    """It ignores a recurrent layer's `clip`."""
    plant(monkeypatch, lambda graph: [node.attributes.pop("clip", None) for node in graph])
    assert verified(small_models.recurrent(clip=0.5), tmp_path).status == "failed"


@pytest.mark.parametrize("answer", ["a refusal", "NaN"])
def test_the_cross_check_cannot_excuse_a_call_by_having_no_answer(tmp_path, monkeypatch, answer):
    """The bundle is wrong only for large inputs, on which `onnx.reference` is made to give up."""
    text = "g (float[8] x) => (float[8] y) { y = Min(x, most) }"
    plant(monkeypatch, lambda g: edit_weights(g.initializers["most"], lambda a: a.fill(100)))
    run_all = Evaluator.run

    def giving_up(self, arrays):
        if arrays["x"].max() < 100:
            return run_all(self, arrays)
        if answer == "NaN":
            return {"y": np.full(8, np.nan, np.float32)}
        raise RunError("too large")

    monkeypatch.setattr(Evaluator, "run", giving_up)
    assert verified(parse(text, most=np.float32([200])), tmp_path).status == "failed"


def test_the_cross_check_is_stopped_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_SECONDS", -1)
    verification = verified(small_resize(), tmp_path)
    assert verification.status == "failed"
    assert "was stopped after" in verification.notes[-1]


def batch_first_lstm():
    weights = small_models.random_weights(W=(1, 32, 3), R=(1, 32, 8))
    layer = small_models.node("LSTM", ["x", "W", "R"], ["y"], hidden_size=8, layout=1, clip=2.0)
    return small_models.model_of([layer], {"x": [2, 5, 3]}, {"y": [2, 5, 1, 8]}, weights)


def test_a_model_that_onnx_runtime_refuses_is_checked_as_given(tmp_path):
    verification = verified(batch_first_lstm(), tmp_path)
    assert verification.status == "passed"
    assert verification.checks[0].reference == "onnx.reference on the model as given"
    assert not any("normalized" in check.reference for check in verification.checks)


def test_a_fault_in_normalizing_such_a_model_is_caught(tmp_path, monkeypatch):
    normalize = glowbridge.pipeline.model_loader.normalize

    def faulty(*arguments):
        network = normalize(*arguments)
        wrong_weight(np.random.default_rng(0))(network.model.graph)
        return network

    monkeypatch.setattr(glowbridge.pipeline.model_loader, "normalize", faulty)
    verification = verified(batch_first_lstm(), tmp_path)
    assert (verification.status, verification.fault.stage) == ("failed", "normalize")


def test_a_model_that_nothing_can_run_fails(tmp_path, monkeypatch):
    def refuse(*_arguments, **_keywords):
        raise RunError("no kernel for Tanh")

    monkeypatch.setattr(Session, "__init__", refuse)
    monkeypatch.setattr(Evaluator, "__init__", refuse)
    verification = verified(small_models.dense(), tmp_path)
    assert verification.status == "failed" and not any(tmp_path.iterdir())
    assert "no kernel for Tanh" in verification.reason and "--no-verify" in verification.reason


def test_the_evaluator_agrees_with_onnx_runtime_on_ordinary_layers():
    model = every_kernel().model()
    feeds = {model.graph.input[0].name: np.int64([[1, 6, 0, 2, 5]])}
    assert_close(Evaluator(model, {}).run(feeds), run(model, feeds))


def test_a_mask_of_minus_infinity_is_right_where_onnx_runtime_has_the_lowest_float(tmp_path):
    text = """g (float[1,1,3,4] q, float[1,1,3,4] k, float[1,1,3,4] v)
        => (float[1,1,3,4] y, float[1,1,3,3] scores) {
        y, "", "", scores = Attention<is_causal=1, qk_matmul_output_mode=2>(q, k, v)
    }"""
    assert verified(parse(text, opset=23), tmp_path).status == "passed"
    x = noise(1, 1, 3, 4)
    assert glowbridge.load(tmp_path).run(q=x, k=x, v=x)["scores"][0, 0, 0, 2] == -np.inf

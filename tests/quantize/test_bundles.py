"""Bundles made with `--quantize`, through the command line."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import small_models
from support.bundles import contents
from support.graphs import noise, run
from support.quantizing import decibels, perceptron, samples_for
from typer.testing import CliRunner

import glowbridge
from glowbridge import pipeline
from glowbridge.cli.commands import app

MODEL = small_models.classifier()
DATA = samples_for(MODEL, 50)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the float model and its bundle, and the report. The data is gone."""
    folder = tmp_path_factory.mktemp("built")
    onnx.save(MODEL, folder / "net.onnx")
    np.savez(folder / "data.npz", **DATA)
    flags = ["--quantize", "int8", "--calibration", folder / "data.npz"]
    report = command("compile", folder / "net.onnx", "-o", folder / "out", *flags, "--json")
    text = command("normalize", folder / "net.onnx", "-o", folder / "int8.onnx", *flags, "-v")
    assert "top-1 agreement" in text and "SNR if only this layer is quantized" in text
    (folder / "data.npz").unlink()
    return folder, json.loads(report)


def test_the_report_has_the_bundles_own_figures(built):
    folder, report = built
    bundle, held_out = glowbridge.load(folder / "out"), DATA["image"][4::5]
    actual = np.array([bundle.run(image=image)["scores"] for image in held_out])
    expected = np.array([run(MODEL, {"image": image})["scores"] for image in held_out])
    found = report["quantization"]
    assert (found["samples"], found["calibration_samples"]) == (10, 40)
    assert found["outputs"] == [
        {
            "name": "scores",
            "snr_db": pytest.approx(decibels(actual, expected), abs=0.06),
            "top1_agreement": np.mean(actual.argmax(-1) == expected.argmax(-1)),
            "not_finite": 0,
            "perplexity": None,
            "shortfall": None,
        }
    ]
    assert found["outputs"][0]["snr_db"] > 25
    ranked = [layer["snr_db"] for layer in found["layers"]]
    assert ranked == sorted(ranked) and {"c1", "c2"} < {x["layer"] for x in found["layers"]}
    assert report["verification"]["status"] == "passed"
    assert [x["operator"] for x in report["float_layers"]] == ["QuantizeLinear", "DequantizeLinear"]


def test_a_mapping_gives_the_same_bytes_as_its_file(built, tmp_path):
    flags = {"quantize": "int8", "calibration": DATA, "verify": False}
    glowbridge.compile(built[0] / "net.onnx", output=tmp_path, **flags)
    assert contents(tmp_path) == contents(built[0] / "out")


def test_the_bundle_needs_no_calibration_data_later(built):
    folder, _ = built
    assert "passed" in command("verify", folder / "out")
    assert "before quantizing" in command(
        "verify", "-v", folder / "out", "--model", folder / "net.onnx"
    )
    assert "passed" in command("verify", folder / "out", "--model", folder / "int8.onnx")
    assert "converts between floats and integers" in command("inspect", folder / "out")


def test_another_float_model_fails(built, tmp_path):
    onnx.save(small_models.classifier(lead=0.01), tmp_path / "other.onnx")
    report = command("verify", built[0] / "out", "--model", tmp_path / "other.onnx", status=1)
    assert "failed: before quantizing" in report and "'logits' (Gemm)" in report


def test_a_fault_in_normalizing_is_caught(monkeypatch, tmp_path):
    normalize = pipeline.model_loader.normalize

    def off_by_a_little(weights):
        weights["w1"][3, 3] += 0.01

    def faulty(proto, options):
        wrong = normalize(perceptron(change=off_by_a_little), options)
        return replace(normalize(proto, options), model=wrong.model)

    monkeypatch.setattr(pipeline.model_loader, "normalize", faulty)
    with pytest.raises(glowbridge.VerificationError, match=r"(?s)before quantizing.*normalize"):
        glowbridge.compile(perceptron(), output=tmp_path / "out", quantize="weights")
    assert not (tmp_path / "out").exists()


def test_int8_ends_in_another_layout_for_another_cpu():
    flags = {"int8_io": True, "layout": "nhwc", "target": "cortex-m0plus"}
    bundle = glowbridge.compile(MODEL, quantize="int8", calibration=DATA, **flags)
    manifest = bundle.manifest
    [image], [scores] = manifest.inputs, manifest.outputs
    assert (image.dtype, image.shape, scores.dtype) == ("int8", (1, 12, 12, 3), "int8")
    assert manifest.float_layers == ()
    assert not [name for name in manifest.library_calls if name.startswith("__aeabi_f")]
    x = DATA["image"][0]
    steps = np.int8(np.rint(x.transpose(0, 2, 3, 1) / image.scale) + image.zero_point)
    actual = (np.float32(bundle.run(image=steps)["scores"]) - scores.zero_point) * scores.scale
    assert decibels(actual, run(MODEL, {"image": x})["scores"]) > 25


def test_a_recurrent_bundle_takes_short_steps():
    model, x = small_models.recurrent(steps=4, scale=0.3), noise(4, 1, 3)
    bundle = glowbridge.compile(model, quantize="weights")
    assert all(state.lifted for state in bundle.manifest.states)
    y = np.concatenate([bundle.step(x=part)["y"] for part in (x[:1], x[1:])])
    assert 35 < decibels(y, run(model, {"x": x})["y"]) < 70
    assert pipeline.verify_existing_bundle(bundle.path).status == "passed"

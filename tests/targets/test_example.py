"""Builds and runs the keyword spotting firmware in `examples/`."""

import os
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from elftools.elf.elffile import ELFFile
from support.bundles import program, shell
from support.small_models import model_of, node, random_weights

EXAMPLE = Path(__file__).parents[2] / "examples" / "keyword_spotting"


@pytest.mark.slow
def test_the_firmware_prints_what_onnx_runtime_computes(tmp_path):
    cmake, *_ = map(program, ("cmake", "arm-none-eabi-g++", "qemu-system-arm"))
    nodes = [
        node("Conv", ["mfcc", "filters"], ["convolved"], strides=[2, 2]),
        node("Relu", ["convolved"], ["positive"]),
        node("Flatten", ["positive"], ["flat"]),
        node("MatMul", ["flat", "classes"], ["logits"]),
        node("Softmax", ["logits"], ["word/scores"]),
    ]
    weights = random_weights(0.2, filters=(4, 1, 3, 3), classes=(48, 12))
    model = model_of(nodes, {"mfcc": [1, 1, 9, 7]}, {"word/scores": [1, 12]}, weights)
    onnx.save(model, tmp_path / "kws.onnx")
    features = np.random.default_rng(0).normal(size=(1, 1, 9, 7)).astype(np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = session.run(None, {"mfcc": features})[0][0]

    build = tmp_path / "build"
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    model_path = f"-DMODEL={tmp_path / 'kws.onnx'}"
    shell(cmake, "-S", EXAMPLE, "-B", build, model_path, env=os.environ | {"PATH": path})
    features.tofile(build / "features.bin")
    shell(cmake, "--build", build)
    lines = shell(cmake, "--build", build, "--target", "run").splitlines()

    last = next(at for at, line in enumerate(lines) if line.startswith("heard: "))
    words, scores = zip(*map(str.split, lines[last - 12 : last]), strict=True)
    np.testing.assert_allclose(np.array(scores, float), expected, atol=2e-6)
    assert lines[last] == f"heard: {words[expected.argmax()]}"
    with (build / "firmware").open("rb") as firmware:
        section = ELFFile(firmware).get_section_by_name(".weights")
        assert section.data() == (build / "glowbridge/kws" / "kws.weights.bin").read_bytes()
        assert section["sh_addr"] < 512 << 10  # in flash

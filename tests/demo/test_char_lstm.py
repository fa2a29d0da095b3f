"""The demo model's files agree with one another, and its C++ program with PyTorch."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support.bundles import WARNINGS, program, shell

import glowbridge

CHECKOUT = Path(__file__).parents[2]
FOLDER = CHECKOUT / "models" / "char_lstm"
SOURCE = runpy.run_path(FOLDER / "char_lstm.py")
VOCABULARY = SOURCE["VOCABULARY"]
NEW_CHARACTERS = 60


@pytest.fixture(scope="module")
def model():
    model = SOURCE["CharLSTM"]()
    model.load_state_dict(torch.load(FOLDER / "char_lstm.pth", weights_only=True))
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def bundle_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("char lstm")
    glowbridge.compile(FOLDER / "char_lstm.onnx", output=folder)
    return folder


@pytest.fixture(scope="module")
def complete(bundle_folder, tmp_path_factory):
    build = tmp_path_factory.mktemp("complete")
    options = [f"-DBUNDLE={bundle_folder}", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}"]
    shell(program("cmake"), "-S", CHECKOUT / "examples" / "complete", "-B", build, *options)
    shell(program("cmake"), "--build", build)
    return build / "complete"


def logits_of(model, text):
    return model(torch.tensor([[VOCABULARY.index(character) for character in text]]))[0]


def test_the_vocabulary_file_is_the_models():
    assert json.loads((FOLDER / "vocabulary.json").read_text()) == VOCABULARY


def test_the_onnx_file_gives_pytorchs_logits_for_every_token(model):
    session = onnxruntime.InferenceSession(FOLDER / "char_lstm.onnx")
    for token, character in enumerate(VOCABULARY):
        (logits,) = session.run(["logits"], {"tokens": np.array([[token]])})
        np.testing.assert_allclose(logits[0], logits_of(model, character), atol=1e-4)


def test_steps_equal_one_pytorch_run_over_held_out_text(model, bundle_folder):
    # A single token meets a zero state, so only a stream exercises the recurrent weights.
    text = runpy.run_path(FOLDER / "corpus.py")["held_out_text"]()[:500]
    bundle = glowbridge.load(bundle_folder)
    steps = [bundle.step(tokens=np.array([[VOCABULARY.index(character)]])) for character in text]
    assert {"lstm_h_out", "lstm_c_out"} < steps[0].keys()
    expected = logits_of(model, text).numpy()
    actual = [outputs["logits"].ravel() for outputs in steps]
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "prompt", ["When an exception", "".join(VOCABULARY)], ids=["words", "every character"]
)
def test_the_programs_greedy_text_is_pytorchs(model, complete, prompt):
    text = shell(complete, prompt).removesuffix("\n")
    # The text is greedy when each new character is PyTorch's choice after all that precede it.
    choices = logits_of(model, text[:-1])[-NEW_CHARACTERS:].argmax(dim=1)
    assert text == prompt + "".join(VOCABULARY[token] for token in choices)


@pytest.mark.parametrize(("prompt", "reason"), [("", "give one prompt"), ("naïve", "ASCII")])
def test_the_program_refuses_a_prompt_it_cannot_read(complete, prompt, reason):
    result = subprocess.run([complete, prompt], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert reason in result.stderr

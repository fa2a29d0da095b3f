"""The demo model's files agree with one another, and its C++ program with PyTorch."""

import json
import re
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
NEW_CHARACTERS = 200
FLAGS = {"tokenizer": FOLDER / "vocabulary.json"}


@pytest.fixture(scope="module")
def model():
    model = SOURCE["CharLSTM"]()
    model.load_state_dict(torch.load(FOLDER / "char_lstm.pth", weights_only=True))
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def bundle_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("char lstm")
    glowbridge.compile(FOLDER / "char_lstm.onnx", output=folder, **FLAGS)
    return folder


@pytest.fixture(scope="module")
def complete(bundle_folder, tmp_path_factory):
    build = tmp_path_factory.mktemp("complete")
    options = ["-DGLOWBRIDGE_PYTHON_MODULE=OFF", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}"]
    shell(program("cmake"), "-S", bundle_folder, "-B", build, *options)
    shell(program("cmake"), "--build", build)

    def run(lines, *flags):
        return subprocess.run([build / "char_lstm_main", *flags], input=lines, capture_output=True)

    return run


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


def assert_greedy(model, prompt, new):
    """Each new character must be PyTorch's choice after all that precede it."""
    choices = logits_of(model, prompt + new[:-1])[len(prompt) - 1 :].argmax(dim=1)
    assert len(new) == NEW_CHARACTERS
    assert new == "".join(VOCABULARY[token] for token in choices)


@pytest.mark.parametrize(
    "prompt", ["When an exception", "".join(VOCABULARY[1:])], ids=["words", "every character"]
)
def test_the_programs_greedy_text_is_pytorchs(model, complete, prompt):
    done = complete(f"{prompt}\n".encode(), "--max-tokens", str(NEW_CHARACTERS))
    assert_greedy(model, prompt, done.stdout.decode().removesuffix("\n"))


@pytest.mark.slow
def test_the_greedy_text_on_an_emulated_cortex_m4_is_pytorchs(model):
    bundle = glowbridge.compile(
        FOLDER / "char_lstm.onnx", target="cortex-m4", verify=False, **FLAGS
    )
    assert_greedy(model, "When an", bundle.generate("When an", NEW_CHARACTERS))


def test_the_program_samples_as_python_does(complete, bundle_folder):
    done = complete(b"\xef\xbb\xbfThe\r\n", "--top-p", "0.9", "--seed", "7")
    assert (
        done.stdout.decode()
        == glowbridge.load(bundle_folder).generate("The", top_p=0.9, seed=7) + "\n"
    )


def test_the_program_reports_each_bad_line_and_goes_on(complete):
    done = complete("\nnaïve\n".encode() + b"\xff\nThe", "--max-tokens", "1")
    assert (done.returncode, done.stdout) == (1, b"\n\n\n \n")
    causes = ("line 1: the text is empty", "line 2: .* vocabulary", "line 3: .* UTF-8")
    assert re.search(".*".join(causes), done.stderr.decode(), re.DOTALL)


@pytest.mark.parametrize("flags", [["--max-tokens"], ["--max-tokens", "-1"], ["--seed", "x"]])
def test_the_program_refuses_wrong_flags(complete, flags):
    assert complete(b"The\n", *flags).returncode == 2

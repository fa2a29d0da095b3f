"""Verification fails for a text bundle that feeds its model wrongly, though all its files agree."""

import hashlib
import shutil

import numpy as np
import pytest
import torch
from support.bundles import edit_manifest
from support.graphs import noise
from support.text_models import LENGTH, WORDS, attention_classifier, language_model, text_bundle

import glowbridge
from glowbridge import pipeline
from glowbridge.options.text import Role
from glowbridge.text import plan

# It needs its mask for the attention, and its padding id to count the tokens.
BIAS = "bias = Where(m, low, zero)"
EMBED = """rows = Gather(places, pos)
  is_padding = Equal(ids, pad)
  each = Where(is_padding, zero, one)
  total = ReduceSum(each)
  shifted = Add(words, rows)
  x = Div(shifted, total)"""


def model_of(length):
    inputs = ["bool[1,n] m", "int64[1,n] pos"]
    weights = {"places": noise(9, 5), "pad": np.int64(0)}
    return attention_classifier(inputs, BIAS, length=length, embed=EMBED, **weights)


def corrupted(folder, copy, old, new, change_manifest=None):
    """A copy of the bundle with its text loader edited, and a checksum to match."""
    shutil.copytree(folder, copy)
    source = (copy / "net.text.cpp").read_text()
    assert source.count(old) == 1
    (copy / "net.text.cpp").write_text(source.replace(old, new))
    digest = hashlib.sha256((copy / "net.text.cpp").read_bytes()).hexdigest()
    edit_manifest(copy, lambda fields: fields["checksums"].update({"net.text.cpp": digest}))
    if change_manifest:
        edit_manifest(copy, lambda fields: change_manifest(fields["text"]))
    return copy


def assert_fails_on_texts(folder):
    verification = pipeline.verify_existing_bundle(folder)
    assert verification.status == "failed"
    assert verification.reason.startswith("texts, against"), verification.reason


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Bundles by the length that their model declares."""
    found = {}
    for length, flags in (("n", {"dim": {"n": LENGTH}}), (LENGTH, {})):
        model, folder = model_of(length), tmp_path_factory.mktemp("encoder")
        found[length] = text_bundle(
            model, WORDS, folder, text_input="pos=positions:2", **flags
        ).path
        assert pipeline.verify_existing_bundle(found[length]).status == "passed"
    return found


@pytest.mark.parametrize("length", ["n", LENGTH], ids=["any length", "one length"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(!present)", "(present)"),
        ("kPad = 0", "kPad = 1"),
        ("position + 2", "position + 1"),
        ("kPadding = Side::kRight", "kPadding = Side::kLeft"),
        ("kTruncation = Side::kNeither", "kTruncation = Side::kRight"),
    ],
    ids=["mask polarity", "pad id", "position offset", "padding side", "truncation"],
)
def test_a_corrupted_loader_fails(encoders, tmp_path, length, old, new):
    assert_fails_on_texts(corrupted(encoders[length], tmp_path / "copy", old, new))


@pytest.mark.parametrize(
    ("old", "new", "part", "change"),
    [
        ("(!present)", "(present)", "inputs", {"m": "mask"}),
        ("kPad = 0", "kPad = 1", "padding", {"token": 1}),
        ("kPadding = Side::kRight", "kPadding = Side::kLeft", "padding", {"side": "left"}),
    ],
    ids=["mask polarity", "pad id", "padding side"],
)
def test_it_fails_though_the_manifest_agrees_with_it(encoders, tmp_path, old, new, part, change):
    copy = corrupted(
        encoders["n"], tmp_path / "copy", old, new, lambda text: text[part].update(change)
    )
    assert_fails_on_texts(copy)


def test_a_bundle_that_cannot_run_here_is_written_unverified(tmp_path):
    model, flags = model_of(LENGTH), {"target": "windows-arm64", "text_input": "pos=positions:2"}
    bundle = text_bundle(model, WORDS, tmp_path, verify=True, **flags)
    assert pipeline.verify_existing_bundle(bundle.path).status == "unverified"


class OwnPositions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(len(WORDS), 4), torch.nn.Embedding(12, 4)

    def forward(self, tokens, positions=None):
        positions = torch.arange(tokens.shape[1]) + 2 if positions is None else positions
        return self.words(tokens) + self.places(positions)


def test_a_wrong_guess_is_not_shared_with_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "infer_roles", lambda *_: {"positions": Role("positions", "0")})
    shapes = dict.fromkeys(("tokens", "positions"), f"1x{LENGTH}:int64")
    with pytest.raises(glowbridge.VerificationError, match="texts, against PyTorch"):
        text_bundle(OwnPositions(), WORDS, tmp_path, shape=shapes, verify=True)


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("generator"), {"tokens": (1, 4)}
    return text_bundle(language_model(len(WORDS)), WORDS, folder, shape=shape, verify=True).path


@pytest.mark.parametrize(
    ("old", "new"),
    [("stream.finish()", "stream.flush()"), ("data() + slot * 8", "data() + slot / 2 * 8")],
    ids=["the prompt's outputs", "the new tokens"],
)
def test_a_corrupted_generator_fails(generator, tmp_path, old, new):
    assert_fails_on_texts(corrupted(generator, tmp_path / "copy", old, new))


@pytest.mark.parametrize("quantize", ["weights", "int8"])
def test_a_quantized_bundle_is_checked_too(tmp_path, quantize):
    model = attention_classifier(
        ["bool[1,n] m"], "bias = Where(m, minus, zero)", minus=np.float32(-30)
    )
    ids = np.random.default_rng(0).integers(0, len(WORDS), (32, 1, LENGTH))
    flags = {"calibration": {"ids": ids, "m": ids == 0}} if quantize == "int8" else {}
    bundle = text_bundle(model, WORDS, tmp_path, dim={"n": LENGTH}, quantize=quantize, **flags)
    assert pipeline.verify_existing_bundle(bundle.path).status == "passed"
    assert_fails_on_texts(corrupted(bundle.path, tmp_path / "copy", "(!present)", "(present)"))

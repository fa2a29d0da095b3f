"""Text bundles that earlier versions wrote still open, run, generate and verify.

`released/VERSION.tar.xz` holds the folders that `glowbridge.compile` wrote for x86-64, from the
models of `support.text_models`: a `generator`, a `padded` encoder, and a `translator` with its
stepping `encoder`.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.graphs import run
from support.text_models import greedy, gru_step, masked_encoder, next_logits, text_bundle

import glowbridge
from glowbridge import pipeline, runtime
from glowbridge.bundle.folder import read_manifest

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name)
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder)
    if reason := runtime.why_not_runnable(read_manifest(folder / "generator")):
        pytest.skip(reason)
    return folder


@pytest.mark.parametrize("name", ["generator", "padded", "translator"])
def test_it_verifies(released, name):
    verification = pipeline.verify_existing_bundle(released / name)
    assert verification.status == "passed", verification.summary
    assert any("compile it again" in warning for warning in verification.warnings)


def test_a_generator_generates(released):
    expected = "".join("abcde"[token] for token in greedy(next_logits(5), [1, 0, 3], 20))
    assert glowbridge.load(released / "generator").generate("bad", 20) == expected


def test_a_padded_encoder_pads_and_cuts(released):
    bundle, mask = glowbridge.load(released / "padded"), np.array([[1, 1, 0, 0]])
    feeds = {"input_ids": mask * 2, "attention_mask": mask, "token_type_ids": mask * 0}
    expected = run(masked_encoder(3, 4), feeds)["embedding"]
    np.testing.assert_allclose(bundle.run_text("cc")["embedding"], expected, atol=1e-5)
    with pytest.warns(UserWarning, match="truncated: 1 of"):
        bundle.run_text("abcab")


def test_a_stepping_encoder_joins_a_new_decoder(released, tmp_path):
    decoder, words = gru_step(7, head=True, seed=2), ["un", "deux", "trois", "quatre", "cinq"]
    flags = {"target": "x86-64", "verify": True}
    vocabulary = ["<s>", "</s>", *words]
    new = text_bundle(decoder, vocabulary, tmp_path, encoder=released / "encoder", **flags)
    old = glowbridge.load(released / "translator")
    texts = ["a", "bad", "cede", "dab"]
    assert [new.generate(text, 8) for text in texts] == [old.generate(text, 8) for text in texts]
    with pytest.raises(glowbridge.UsageError, match="compile the encoder again"):
        text_bundle(decoder, vocabulary, tmp_path, encoder=released / "padded", **flags)

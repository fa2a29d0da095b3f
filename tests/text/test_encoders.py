"""An encoder gets the ids, padding and mask that the library would give it."""

import warnings

import numpy as np
import pytest
from support.text_models import masked_encoder, session, text_bundle
from support.tokenizers import SENTENCES, bert
from tokenizers import Tokenizer

import glowbridge

LENGTH = 12


def padding_library(direction):
    library = Tokenizer.from_str(bert().to_str())
    library.enable_padding(length=LENGTH, direction=direction)
    library.enable_truncation(LENGTH)
    return library


@pytest.mark.parametrize(("direction", "target"), [("right", "host"), ("left", "cortex-m4")])
def test_outputs_equal_the_library_with_onnx_runtime(tmp_path, direction, target):
    library = padding_library(direction)
    model = masked_encoder(library.get_vocab_size(), LENGTH)
    bundle = text_bundle(model, library, tmp_path, target=target)
    texts = [SENTENCES[0], "The Café", "", "the " * 10, "the " * 11]
    for text in texts if target == "host" else texts[1:2]:
        encoding = library.encode(text)
        feed = {
            "input_ids": np.array([encoding.ids]),
            "attention_mask": np.array([encoding.attention_mask]),
            "token_type_ids": np.array([encoding.type_ids]),
        }
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outputs = bundle.run_text(text)
        np.testing.assert_allclose(
            outputs["embedding"], session(model).run(None, feed)[0], atol=1e-4
        )
        assert bundle.encode(text) == bert().encode(text).ids
        dropped = len(bundle.encode(text)) - LENGTH
        reports = [f"truncated: {dropped} of" in str(warning.message) for warning in caught]
        assert reports == [True] * (dropped > 0)
    with pytest.raises(glowbridge.BundleError, match="can't generate"):
        bundle.generate("the")


def test_a_length_with_no_room_for_text_is_refused(tmp_path):
    with pytest.raises(glowbridge.BlockedError, match="--shape input_ids="):
        text_bundle(masked_encoder(bert().get_vocab_size(), 2), bert(), tmp_path)


def test_a_bundle_without_a_tokenizer_names_the_flag():
    with pytest.raises(glowbridge.BundleError, match="--tokenizer"):
        glowbridge.compile(masked_encoder(5, 2), verify=False).encode("a")

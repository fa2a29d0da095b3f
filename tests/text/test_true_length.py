"""A text model with an open dimension runs at each text's true length, pairs included."""

import numpy as np
import pytest
import torch
from support.text_models import (
    WORDS,
    attention_classifier,
    masked_encoder,
    recurrent_classifier,
    session,
    text_bundle,
    word_ids,
    word_tokenizer,
)
from tokenizers import processors

import glowbridge


def test_a_model_that_padding_would_change(tmp_path):
    model = recurrent_classifier("y = Tanh(each)", "n,2,1,5", "bidirectional")
    bundle = text_bundle(model, word_tokenizer(), tmp_path, dim="n=2..6", verify=True)
    for count in (2, 3, 6):
        text = " ".join(WORDS[1 : 1 + count])
        [expected] = session(model).run(None, {"ids": word_ids(text)})
        np.testing.assert_allclose(bundle.run_text(text)["y"], expected, atol=1e-5)
    for count, cause in ((1, "fewer tokens"), (7, "more tokens")):
        with pytest.raises(glowbridge.InputError, match=cause):
            bundle.run_text(f"{WORDS[1]} " * count)


@pytest.mark.slow
def test_a_mask_is_found_and_marks_every_token(tmp_path):
    bias = "hidden = Sub(one, mask)\nbias = Mul(hidden, low)"
    model = attention_classifier(["float[1,n] mask"], bias)
    bundle = text_bundle(model, WORDS, tmp_path, dim="n=1..9", split="words", verify=True)
    text = " ".join(WORDS[1:4])
    inputs = {"ids": word_ids(text), "mask": np.ones((1, 3), np.float32)}
    np.testing.assert_allclose(bundle.run_text(text)["y"], *session(model).run(None, inputs), 1e-5)
    with pytest.raises(glowbridge.InputError, match="no pair"):
        bundle.run_text(text, text)


def test_a_pair_gets_its_type_ids(tmp_path):
    library, model = word_tokenizer(), masked_encoder(len(WORDS), 6)
    library.post_processor = processors.TemplateProcessing(
        "$A sep", "$A sep $B:1 sep:1", [("sep", 0)]
    )
    bundle = text_bundle(model, library, tmp_path)
    inputs = {
        "input_ids": [[1, 0, 2, 3, 0, 0]],
        "token_type_ids": [[0, 0, 1, 1, 1, 0]],
        "attention_mask": [[1, 1, 1, 1, 1, 0]],
    }
    [expected] = session(model).run(None, inputs)
    actual = bundle.run_text(WORDS[1], pair=" ".join(WORDS[2:4]))["embedding"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


class MeanOfLstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(len(WORDS), 4)
        self.lstm = torch.nn.LSTM(4, 3, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0].mean(1)


@pytest.mark.slow
def test_a_module_with_a_named_dimension(tmp_path):
    torch.manual_seed(0)
    module, flags = MeanOfLstm(), {"shape": "tokens=1,seq:int64", "dim": "seq=1..9"}
    bundle = text_bundle(module, word_tokenizer(), tmp_path, verify=True, **flags)
    for text in (WORDS[1], " ".join(WORDS[1:5]), WORDS[2]):
        expected = module(torch.tensor(word_ids(text))).detach()
        np.testing.assert_allclose(bundle.run_text(text)["output"], expected, atol=1e-5)


@pytest.mark.slow
def test_a_model_with_state_starts_each_text_afresh(tmp_path):
    model = recurrent_classifier("y = Tanh(each)", "n,1,1,5")
    bundle = text_bundle(model, word_tokenizer(), tmp_path, dim="n=1..6", verify=True)
    for text in (" ".join(WORDS[1:5]), WORDS[2]):
        [expected] = session(model).run(None, {"ids": word_ids(text)})
        np.testing.assert_allclose(bundle.run_text(text)["y"], expected, atol=1e-5)

"""PyTorch modules give, through `run_text`, what they give for the bare ids of the text."""

import numpy as np
import pytest
import torch
import transformers
from support.text_models import WORDS, text_bundle, word_ids, word_tokenizer
from torch import nn

import glowbridge
from glowbridge import pipeline

LENGTH = 8
TEXTS = ["good", "bad film", "not very good not very bad very good"]
SMALL = {"vocab_size": len(WORDS), "initializer_range": 0.5, "max_position_embeddings": 16}
ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, **SMALL}
BERT = {"intermediate_size": 8, **ENCODER}
USUAL = ("input_ids", "attention_mask")


def assert_equals_module(bundle, call, output):
    for text in TEXTS:
        with torch.no_grad():
            expected = call(torch.from_numpy(word_ids(text))).numpy()
        actual = bundle.run_text(text)[output][tuple(map(slice, expected.shape))]
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "config", "names", "output"),
    [
        ("RobertaModel", BERT, (*USUAL, "token_type_ids", "position_ids"), "last_hidden_state"),
        ("GPT2ForSequenceClassification", {**ENCODER, "pad_token_id": 7}, USUAL, "logits"),
        slow("BertModel", BERT, (*USUAL, "token_type_ids", "position_ids"), "pooler_output"),
        slow("MPNetModel", BERT, (*USUAL, "position_ids"), "last_hidden_state"),
        slow("DistilBertForSequenceClassification", {"hidden_dim": 8, **ENCODER}, USUAL, "logits"),
        slow("GPT2ForSequenceClassification", {**ENCODER, "pad_token_id": 7}, USUAL[:1], "logits"),
        slow(
            "LlamaModel",
            {**BERT, "use_cache": False},
            (*USUAL, "position_ids"),
            "last_hidden_state",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_transformers_modules_need_no_flag(tmp_path, kind, config, names, output):
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**config)).eval()
    model.config.use_cache = False
    shapes = dict.fromkeys(names, f"1x{LENGTH}:int64")
    bundle = text_bundle(model, word_tokenizer(), tmp_path, shape=shapes, verify=True)
    assert_equals_module(bundle, lambda ids: model(input_ids=ids)[output], output)
    assert pipeline.verify_existing_bundle(bundle.path).status == "passed"


class PaddingMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), 4)
        self.attend = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, tokens, mask):
        x = self.words(tokens)
        return self.attend(x, x, x, key_padding_mask=mask)[0][:, 0]


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(len(WORDS), 4), nn.LSTM(4, 2, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.words(tokens))[0][:, -1]


class PartsOfSpeech(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(len(WORDS), 4), nn.Embedding(17, 4)

    def forward(self, tokens, pos=None):
        return self.words(tokens) if pos is None else self.words(tokens) + self.tags(pos)


def test_a_mask_that_goes_to_key_padding_mask_is_true_at_padding(tmp_path):
    torch.manual_seed(0)
    model = PaddingMask().eval()
    shapes = {"tokens": f"1x{LENGTH}:int64", "mask": f"1x{LENGTH}:bool"}
    bundle = text_bundle(model, WORDS, tmp_path, shape=shapes, verify=True)
    assert_equals_module(bundle, lambda ids: model(ids, ids == 0), "output")


def test_an_lstms_last_output_is_the_last_tokens(tmp_path):
    torch.manual_seed(0)
    model = LastState().eval()
    bundle = text_bundle(model, WORDS, tmp_path, shape={"tokens": "1x5:int64"}, verify=True)
    assert_equals_module(bundle, model, "output")
    assert pipeline.verify_existing_bundle(bundle.path).status == "passed"


def test_parts_of_speech_are_not_taken_for_positions(tmp_path):
    shapes = dict.fromkeys(("tokens", "pos"), f"1x{LENGTH}:int64")
    with pytest.raises(glowbridge.BlockedError, match="'pos': it indexes 17 embeddings"):
        text_bundle(PartsOfSpeech(), WORDS, tmp_path, shape=shapes)

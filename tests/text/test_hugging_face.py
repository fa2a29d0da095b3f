"""Tokenizers as Hugging Face models bring them: objects, BERT's vocab.txt, and spare rows."""

import json

import numpy as np
import pytest
import transformers
from support.text_models import greedy, language_model, masked_encoder, next_logits, session
from tokenizers import Tokenizer, models, pre_tokenizers

import glowbridge
from glowbridge.text.token_io import _check_fit
from glowbridge.text.tokenizer import read_vocabulary

LINES = [
    *("[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cafe", "café"),
    *("play", "##ing", "##s", ",", "!", "1", "中", "##文", "文", "game", "<x>", "."),
]
TEXTS = ["The Café, playing.", "the cafés [MASK] 中文 [unused0]", "plays Covid<x> [E1] dog", ""]
ADDED = {"22": {"content": "covid", "normalized": True}, "23": {"content": "[E1]", "special": True}}


def bert_folder(folder, newline="\n", **files):
    (folder / "vocab.txt").write_bytes("".join(line + newline for line in LINES).encode())
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder / "vocab.txt"


def numbered(size):
    library = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, "w0"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return library


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"do_lower_case": True}, {}),
        ({"do_lower_case": False, "tokenizer_class": "DistilBertTokenizerFast"}, {}),
        ({"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}, {}),
        ({"do_lower_case": True, "unk_token": "<x>"}, {"config": {"model_type": "electra"}}),
        ({"do_lower_case": True, "additional_special_tokens": ["[unused0]"]}, {}),
        ({"do_lower_case": True}, {"added_tokens": {"covid": 22}}),
        ({"do_lower_case": True, "added_tokens_decoder": ADDED}, {}),
    ],
)
def test_vocab_txt_is_read_as_transformers_reads_it(tmp_path, settings, files):
    path = bert_folder(tmp_path, tokenizer_config=settings, **files)
    expected = transformers.BertTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"]
    assert [read_vocabulary(path).tokenizer.encode(text).ids for text in TEXTS] == expected
    bert_folder(tmp_path, "\r\n")
    assert [read_vocabulary(tmp_path).tokenizer.encode(text).ids for text in TEXTS] == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config": {"model_type": "bert"}}, "has capitals, as in 'The'.*do_lower_case"),
        ({"tokenizer_config": {"do_lower_case": "false"}}, "to true or false"),
        ({"tokenizer_config": {"do_lower_case": True, "cls_token": "<s>"}}, "no line is '<s>'"),
        ({"tokenizer_config": {"do_lower_case": True}, "added_tokens": {"a": 40}}, "the id 40"),
        ({"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "pieces of words"),
        ({}, "tokenizer_config.json beside it"),
    ],
)
def test_vocab_txt_is_refused_where_its_rules_are_unknown(tmp_path, files, cause):
    with pytest.raises(glowbridge.ModelError, match=cause):
        read_vocabulary(bert_folder(tmp_path, **files))


def test_an_encoder_with_a_tokenizer_of_transformers(tmp_path):
    given = transformers.BertTokenizer({token: index for index, token in enumerate(LINES)})
    inputs = dict(given(TEXTS[0], padding="max_length", max_length=10, return_tensors="np"))
    given("the", truncation=True, max_length=3)  # The bundle must not take over this limit.
    model = masked_encoder(len(LINES), 10)
    bundle = glowbridge.compile(model, tokenizer=given, verify=False)
    [expected] = session(model).run(None, inputs)
    np.testing.assert_allclose(bundle.run_text(TEXTS[0])["embedding"], expected, atol=1e-5)
    assert given.backend_tokenizer.truncation["max_length"] == 3


def test_objects_that_cannot_be_used():
    for given in ({"a": 0}, ["a"], print):
        with pytest.raises(glowbridge.UsageError, match="tokenizer= takes a path"):
            glowbridge.compile(language_model(8), tokenizer=given)
    custom = numbered(8)
    custom.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(object())
    with pytest.raises(glowbridge.ModelError, match="can't be saved"):
        read_vocabulary(custom)

    class Prefixing(transformers.BertTokenizer):
        def __call__(self, text):
            return super().__call__(f"query: {text}")

    with pytest.raises(glowbridge.ModelError, match="different ids"):
        read_vocabulary(Prefixing())


def test_an_id_without_a_token_is_never_generated():
    size, rows = 260, 390
    given = transformers.PreTrainedTokenizerFast(tokenizer_object=numbered(size), eos_token="w9")
    bundle = glowbridge.compile(language_model(rows), tokenizer=given, shape="1,1", verify=False)
    logits = next_logits(rows)
    assert max(greedy(logits, [3, 4], 20)) >= size
    expected = greedy(lambda ids: logits(ids)[:size], [3, 4], 20, stop=9)
    assert bundle.generate("w3 w4", 20).split() == [f"w{token}" for token in expected]
    assert bundle.manifest.text.stop_token == 9
    # An id without a token would leave the text short.
    for flags in ({"temperature": 5.0, "seed": 1}, {"beams": 3}):
        assert len(bundle.generate("w3 w4", 8, **flags).split()) == 8


def test_how_many_rows_may_be_spare(tmp_path):
    _check_fit(read_vocabulary(numbered(50_295)), 51_200, None)
    with pytest.raises(glowbridge.BlockedError, match="vocab_size is 30522"):
        _check_fit(read_vocabulary(numbered(28_996)), 30_522, None)  # cased and uncased BERT
    library = numbered(10)
    library.add_special_tokens(["<image>"])
    library.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"vocab_size": 999}')
    _check_fit(read_vocabulary(tmp_path), 999, None)
    for rows, cause in ((998, "998 rows"), (10, "none for the added token '<image>'")):
        with pytest.raises(glowbridge.BlockedError, match=cause):
            _check_fit(read_vocabulary(tmp_path), rows, None)

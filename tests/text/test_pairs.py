"""Pairs, offsets, truncation, and texts that are given as several spans."""

import itertools

import pytest
from support.text_models import masked_encoder, text_bundle
from support.tokenizers import bert, compiled, marked_bpe, mistral, roberta, t5
from tokenizers import Tokenizer

import glowbridge
from glowbridge.bundle.text import TextStatus
from glowbridge.verify.text.tokenizer import texts_for, tokens_of


def copy_of(library):
    return Tokenizer.from_str(library.to_str())


def test_offsets_index_the_str_or_the_bytes_given():
    _, tokenizer = compiled(bert)
    text, pair = "\ufeffNaïve 東京", "café"
    for given in ((text, pair), (text.encode(), pair.encode())):
        tokens = [token for token in tokenizer.tokenize(*given) if not token.special]
        slices = [given[token.type_id][token.start : token.end] for token in tokens]
        words = [part if isinstance(part, str) else part.decode() for part in slices]
        assert words == ["Naïve", "東", "京", "café"]


def test_an_empty_pair_is_still_a_pair():
    library, tokenizer = compiled(bert)
    assert tokenizer.tokenize("", "") == tokens_of(library.encode("", ""))


@pytest.mark.parametrize("kind", [bert, roberta])
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_the_librarys_longest_first(kind, side):
    whole, tokenizer = compiled(kind)
    library, words = copy_of(whole), ["the", "at", "back", "and", "said", "left"]
    texts = [" ".join(words[:count]) for count in range(7)]
    for most in range(5, 14):
        library.enable_truncation(most, direction=side)
        for text, pair in itertools.product(texts, [None, *texts]):
            ids = library.encode(text, pair).ids
            dropped = len(whole.encode(text, pair)) - len(ids)
            assert tokenizer.truncate(text, pair, most, side) == (0, ids, dropped)
            refused = (TextStatus.TEXT_TOO_LONG, [], 0) if dropped else (0, ids, 0)
            assert tokenizer.truncate(text, pair, most, None) == refused


@pytest.mark.parametrize("kind", [roberta, t5, mistral])
@pytest.mark.parametrize("plain", [False, True])
def test_spans_are_one_text_and_plain_ones_hold_no_special_token(kind, plain):
    original, tokenizer = compiled(kind)
    library = copy_of(original)
    library.encode_special_tokens = plain
    for text in texts_for(library, 200):
        spans = [(text[:3], plain), ("", plain), (text[3:], plain)]
        expected = library.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode_spans(spans) == expected, ascii(text)


def test_a_plain_span_cant_complete_a_special_token():
    library, tokenizer = compiled(mistral)
    start = library.token_to_id("<s>")
    assert tokenizer.encode_spans([("<s", False), (">", False)]) == [start]
    assert start not in tokenizer.encode_spans([("<s", False), (">", True)])
    assert start not in tokenizer.encode_spans([("<", True), ("s>", False)])


def test_only_the_start_of_a_text_gets_metaspaces_first_marker():
    library, tokenizer = compiled(mistral)
    later = library.encode("<s>said", add_special_tokens=False).ids[1:]
    assert tokenizer.encode_spans([("said", True)], starts_text=False) == later
    assert tokenizer.encode_spans([("said", True)]) != later


@pytest.mark.parametrize("kind", [t5, mistral, pytest.param(marked_bpe, marks=pytest.mark.slow)])
def test_text_that_continues_a_prompt_keeps_its_space(kind):
    library, tokenizer = compiled(kind)
    prompt, ids = (library.encode(t, add_special_tokens=False).ids for t in ("she", "she said"))
    rest = tokenizer.decode(ids[len(prompt) :], starts_text=False)
    assert rest.startswith(" ")
    assert library.decode(prompt) + rest == library.decode(ids)


@pytest.mark.slow
def test_a_bundle_takes_pairs_unless_a_flag_has_changed_its_special_tokens(tmp_path):
    library = t5()
    model = masked_encoder(library.get_vocab_size(), 16)
    bundle = text_bundle(model, library, tmp_path, pad_token="<unk>")
    assert bundle.tokenize("The café", pair="said") == tokens_of(library.encode("The café", "said"))
    assert bundle.encode("The café", pair="said") == library.encode("The café", "said").ids
    bundle = text_bundle(model, library, tmp_path, pad_token="<unk>", start_token="<mask>")
    with pytest.raises(glowbridge.InputError, match="no form for a pair"):
        bundle.encode("The café", pair="said")

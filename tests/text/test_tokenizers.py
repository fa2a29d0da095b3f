"""The C++ tokenizers give the library's ids, and a defined result on bad input."""

import itertools

import pytest
from support.tokenizer_calls import first_decoding_difference
from support.tokenizers import (
    KINDS,
    QUICK_KINDS,
    bert,
    compiled,
    gpt2,
    llama3,
    mistral,
    roberta,
    t5,
)
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

import glowbridge
from glowbridge.bundle.text import TextStatus
from glowbridge.text.tokenizer import lower_tokenizer
from glowbridge.text.tokenizer.components import UnsupportedError
from glowbridge.verify.text.tokenizer import first_difference, first_token_difference, tokens_of

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        *((kind, 400) for kind in QUICK_KINDS),
        *(pytest.param(kind, 10_000, marks=SLOW) for kind in KINDS),
    ],
)
def test_ids_offsets_and_decoded_texts_are_the_librarys_on_seeded_texts(kind, count):
    library, tokenizer = compiled(kind)
    assert first_difference(tokenizer, library, max(count, 1000)) is None
    assert first_token_difference(tokenizer, library, count) is None
    assert first_decoding_difference(tokenizer, library, count) is None


@SLOW
@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_the_librarys_for_every_character(kind):
    library, tokenizer = compiled(kind)
    points = [*range(0xD800), *range(0xE000, 0x110000)]
    for start in range(0, len(points), 4096):
        text = "".join(f"a{chr(point)} " for point in points[start : start + 4096])
        assert tokenizer.encode(text) == library.encode(text).ids, hex(points[start])


def test_the_comparison_notices_another_tokenizer():
    assert "the tokenizer gives" in first_difference(compiled(gpt2)[1], compiled(roberta)[0], 50)
    assert "it gives" in first_token_difference(compiled(gpt2)[1], compiled(roberta)[0], 50)
    assert "and not" in first_decoding_difference(compiled(llama3)[1], compiled(gpt2)[0], 50)


@pytest.mark.parametrize("kind", [gpt2, llama3])
def test_every_short_mixture_of_spaces_and_contractions_splits_as_in_the_library(kind):
    library, tokenizer = compiled(kind)
    for letters in itertools.product(" \n'l1.", repeat=5):
        text = "".join(letters)
        assert tokenizer.encode(text) == library.encode(text).ids, repr(text)


def test_the_precompiled_normalizer_follows_the_librarys_grapheme_clusters():
    library, tokenizer = compiled(t5)
    parts = ("e", "\u0301", "\r", "\n", "\1", "\u0600", "\u2764\u200d", "\u2122", "\u0915\u094d")
    for letters in itertools.product((*parts, "\u0958", "\u0340", "\u0903"), repeat=3):
        text = "".join(letters)
        assert tokenizer.tokenize(text) == tokens_of(library.encode(text)), ascii(text)


@pytest.mark.parametrize("kind", [bert, gpt2, t5, mistral, llama3])
@pytest.mark.parametrize("unit", ["a", "the", " ", "東", "\u0301", "[MAS", "\0", "word "])
def test_very_long_words_and_texts(kind, unit):
    library, tokenizer = compiled(kind)
    text = "e" + unit * 20_000
    assert tokenizer.encode(text) == library.encode(text).ids


@pytest.mark.parametrize("length", [100, 101])
def test_wordpieces_limit_on_a_word(length):
    library, tokenizer = compiled(bert)
    assert tokenizer.encode("e" * length) == library.encode("e" * length).ids


@pytest.mark.parametrize("pattern", ["a{}", "a{}<mask>"], ids=["marks", "spaces"])
def test_a_run_is_exact_up_to_its_limit_and_refused_beyond(pattern):
    library, tokenizer = compiled(roberta)
    unit = "\t" if "mask" in pattern else "\u0301"
    longest = pattern.format(unit * 128)
    assert tokenizer.encode(longest) == library.encode(longest).ids
    with pytest.raises(glowbridge.InputError, match="over 128"):
        tokenizer.encode(pattern.format(unit * 129))


def test_utf8_is_invalid_exactly_where_python_says():
    _, tokenizer = compiled(gpt2)
    edges = b"\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xf0\xf4\xf5"
    for data in map(bytes, itertools.product(edges, edges, b"a\x80", b"a\xbf\xc2")):
        valid = data.decode(errors="ignore").encode() == data
        assert tokenizer.try_encode(data)[0] == (0 if valid else TextStatus.INVALID_UTF8), data
    with pytest.raises(glowbridge.InputError, match="UTF-8"):
        tokenizer.encode("half a pair: \ud83d")


@pytest.mark.parametrize(
    ("part", "value", "name"),
    [
        ("model", models.BPE({"a": 0}, [], dropout=0.5), "dropout"),
        ("model", models.BPE({"a": 0}, [], byte_fallback=True, end_of_word_suffix="_"), "suffix"),
        ("normalizer", normalizers.ByteLevel(), "ByteLevel"),
        ("pre_tokenizer", pre_tokenizers.UnicodeScripts(), "UnicodeScripts"),
        ("pre_tokenizer", pre_tokenizers.Punctuation("merged_with_next"), "MergedWithNext"),
        ("added", AddedToken("b", single_word=True), "single_word"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(part, value, name):
    library = Tokenizer(models.WordLevel({"a": 0}, "a"))
    if part == "added":
        library.add_tokens([value])
    else:
        setattr(library, part, value)
    with pytest.raises(UnsupportedError, match=name):
        lower_tokenizer(library)


def test_a_tokenizer_gets_only_the_tables_that_it_needs():
    assert lower_tokenizer(Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))).tables.size < 32

"""Vocabulary files as people keep them."""

import json

import pytest
from support.tokenizers import sources_of

import glowbridge
from glowbridge.runtime.text import Tokenizer
from glowbridge.text.tokenizer import read_vocabulary

TOKENS = ["<unk>", " ", '"', "\\", "*/", "é", "\u2028", "\x85", "7", "a", "\t"]
FORMS = {
    "lines.txt": "\n".join(TOKENS) + "\n",
    "unended.txt": "\n".join(TOKENS),
    "list.json": json.dumps(TOKENS, indent=1),
    "ids.json": json.dumps({t: i for i, t in reversed([*enumerate(TOKENS)])}, indent=1),
    "tokens.JSON": json.dumps(dict(enumerate(TOKENS)), indent=1, ensure_ascii=False),
}


def read(folder, name, contents):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return read_vocabulary(folder / name)


def tokenizer_of(folder, tokens):
    return Tokenizer(sources_of(read(folder, "v.json", json.dumps(tokens)).library), "net")


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_ids(tmp_path, name, windows):
    text = "\ufeff" + FORMS[name].replace("\n", "\r\n") if windows else FORMS[name]
    assert read(tmp_path, name, text).library.get_vocab() == {t: i for i, t in enumerate(TOKENS)}


def test_awkward_characters_survive(tmp_path):
    tokens = [*TOKENS, "\n", "\0"]
    assert tokenizer_of(tmp_path, tokens).encode("".join(tokens) + "?") == [*range(len(tokens)), 0]


def test_words_split_at_white_space_and_keep_a_newline_token(tmp_path):
    tokenizer = tokenizer_of(tmp_path, ["the", "cat", "\n", "*/"])
    assert tokenizer.encode(" the\tcat\n*/  the") == [0, 1, 2, 3, 0]
    with pytest.raises(glowbridge.InputError, match="'dog'"):
        tokenizer.encode("the dog")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("v.txt", "a\n\n\nb\n", "line 2 is empty"),
        ("v.txt", "the\ncat \n", "line 2, 'cat ', holds white space"),
        ("v.txt", "", "must hold 1"),
        ("v.txt", "a\nb\na\n", "'a' appears 2 times"),
        ("v.txt", "[UNK]\nplay\n##ing\n", "pieces of words"),
        ("v.txt", "é\n".encode("utf-16"), "not UTF-8"),
        ("v.json", '{"a": 0, "b": 0}', "id 0 appears 2 times"),
        ("v.json", '{"a": -1}', "not a token and its id"),
        ("v.json", '["a", 1]', "not a token and its id"),
        ("v.json", '["\\ud800"]', "not UTF-8"),
        ("v.json", "[]", "must hold 1"),
        ("v.json", "[" * 100_000, "recursion"),
        ("v.json", '{"model": {"type": "Other"}}', "can't use the tokenizer"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, contents, cause):
    with pytest.raises(glowbridge.ModelError, match=cause):
        read(tmp_path, name, contents)

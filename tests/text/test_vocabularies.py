"""Plain vocabulary files are read as people save them, or refused with the cause."""

import json
import pickle

import pytest
from support.tokenizer_calls import sources_of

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


def read(folder, name, contents, **flags):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return read_vocabulary(folder / name, **flags)


def tokenizer_of(folder, tokens):
    return Tokenizer(sources_of(read(folder, "v.json", json.dumps(tokens)).tokenizer), "net")


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_ids(tmp_path, name, windows):
    text = "\ufeff" + FORMS[name].replace("\n", "\r\n") if windows else FORMS[name]
    assert read(tmp_path, name, text).tokenizer.get_vocab() == {t: i for i, t in enumerate(TOKENS)}


def test_awkward_characters_survive(tmp_path):
    tokens = [*TOKENS, "\n", "\0"]
    assert tokenizer_of(tmp_path, tokens).encode("".join(tokens) + "?") == [*range(len(tokens)), 0]


def test_words_split_at_white_space_and_keep_a_newline_token(tmp_path):
    tokenizer = tokenizer_of(tmp_path, ["the", "cat", "\n", "*/"])
    assert tokenizer.encode(" the\tcat\n*/  the") == [0, 1, 2, 3, 0]
    with pytest.raises(glowbridge.InputError, match="'dog'"):
        tokenizer.encode("the dog")


def test_a_byte_order_mark_is_no_part_of_a_text(tmp_path):
    tokenizer = tokenizer_of(tmp_path, ["a", "\ufeff"])
    assert tokenizer.encode("\ufeffa\ufeff") == [0, 1]
    assert tokenizer.encode("\ufeff") == []


@pytest.mark.parametrize(
    ("tokens", "split", "text", "ids"),
    [
        (["<unk>", "PAD", "a", "c", "t"], "characters", "cat", [3, 2, 4]),
        (["<unk>", "a", "b", "ch", "sh"], "characters", "chab", [3, 1, 2]),
        (["<unk>", "a", "b", "ch", "sh"], "words", "ch a", [3, 1]),
        (["<unk>", " ", "a", "cat", "sat"], "words", "a cat  sat", [2, 3, 4]),
        (["<unk>", "cat\u00a0", "sat"], "words", "sat", [2]),
        (["<unk>", "go@@", "od", "film"], "words", "go@@ od film", [1, 2, 3]),
        (["<unk>", "good</w>", "fil", "m</w>"], "words", "fil m</w>", [2, 3]),
        (["<unk>", "电影", "我们", "喜欢"], "words", "我们 喜欢 电影", [2, 3, 1]),
        (["<unk>", "电影", "我们", "喜欢"], "characters", "我们喜欢电影", [2, 3, 1]),
        (["<unk>", "これ", "です", "ペン"], "characters", "これペンです", [1, 3, 2]),
        (["<unk>", "แมว", "กิน", "ปลา"], "characters", "แมวกินปลา", [1, 2, 3]),
        *((["<unk>", mark, "a"], "characters", f"a{mark}", [2, 1]) for mark in ("|", "▁", "</w>")),
    ],
)
def test_an_ambiguous_vocabulary_needs_the_flag(tmp_path, tokens, split, text, ids):
    with pytest.raises(glowbridge.ModelError, match=f"--split {split}"):
        read(tmp_path, "v.json", json.dumps(tokens))
    assert (
        read(tmp_path, "v.json", json.dumps(tokens), split=split).tokenizer.encode(text).ids == ids
    )


@pytest.mark.parametrize(
    ("tokens", "text", "ids"),
    [
        (["PAD", " ", "P", "A", "D"], "PAD A", [2, 3, 4, 1, 3]),
        (["<unk>", "<space>", "a", "c", "t"], "a cat", [2, 1, 3, 2, 4]),
        (["<space>", "AA0", "AE1"], "AE1 <space> AA0", [2, 0, 1]),
        (["<unk>", "电", "影"], "电影", [1, 2]),
        (["<s>", "AA0", "AE1", "CH", "B", "K"], "K AE1 B", [5, 2, 4]),
        (["PAD", "a", "cat", "sat", "1,000", "."], "a cat 1,000 .", [1, 2, 4, 5]),
    ],
)
def test_a_clear_vocabulary_needs_none(tmp_path, tokens, text, ids):
    assert read(tmp_path, "v.txt", "\n".join(tokens)).tokenizer.encode(text).ids == ids


def test_a_space_that_is_spelt_out_is_generated_as_a_space(tmp_path):
    assert read(tmp_path, "v.txt", "a\n[SPACE]\n").tokenizer.decode([0, 1, 0]) == "a a"


def test_the_unknown_token_can_be_named(tmp_path):
    vocabulary = read(tmp_path, "v.txt", "<unk>\n[UNK]\ncat\n", unknown_token="[UNK]")
    assert vocabulary.tokenizer.encode("cat dog").ids == [2, 1]
    with pytest.raises(glowbridge.UsageError, match="'UNK' is not a token"):
        read(tmp_path, "v.txt", "<unk>\ncat\n", unknown_token="UNK")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        *(
            ("v.txt", f"token{gap}id\nthe{gap}0\ncat{gap}1\n", "line 2, .* a token and a number")
            for gap in (",", ";", "\t", " ", ", ")
        ),
        ("v.csv", "0,the\n1,cat\n", "line 1, '0,the', holds a token and a number"),
        ("v.csv", '"the"\n"cat"\n', "quotes or delimiters"),
        ("v.csv", "the,noun\ncat,noun\n", "quotes or delimiters"),
        ("v.csv", 'the\ncat\n","\n', "line 3, .* quotes"),
        ("v.csv", "the,\ncat,\n", "quotes or delimiters"),
        *(("v.txt", f"the\ncat{end}\n", "line 2, .* white space") for end in "\xa0\u3000\u200b"),
        ("v.txt", "the\n\ufeffcat\n", "line 2, .* white space"),
        ("v.txt", "<unk>\n[UNK]\ncat\n", "--unknown-token"),
        ("v.json", '{"a": 0, "b": 1, "a": 2}', "key 'a' appears 2 times"),
        ("v.json", '{"0": "a", "0": "b"}', "key '0' appears 2 times"),
        ("v.json", '{"model": {"vocab": {"a": 0, "a": 1}}}', "key 'a' appears 2 times"),
        ("v.txt", "a\n\n\nb\n", "line 2 is empty"),
        ("v.txt", "the\ncat \n", "line 2, 'cat ', holds white space"),
        ("v.txt", "", "must hold 1"),
        ("v.txt", "a\nb\na\n", "'a' appears 2 times"),
        ("v.txt", "[UNK]\nplay\n##ing\n", "pieces of words"),
        ("v.txt", "é\n".encode("utf-16"), "not UTF-8"),
        ("v.json", '{"a": 0, "b": 0}', "id 0 appears 2 times"),
        ("v.json", '{"a": -1}', "not a token and its id"),
        ("v.json", '["a", 1]', "not a token and its id"),
        ("v.json", '["\\ud800"]', "half of a surrogate pair"),
        *[("v.pkl", pickle.dumps({"a": 0}, protocol), "a Python pickle") for protocol in range(6)],
        ("v.pt", b"PK\x03\x04\0\0\x08\x08", "a zip archive"),
        ("v.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02", "a SentencePiece model"),
        ("v.txt", "version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("v.json", "[]", "must hold 1"),
        ("v.json", "[" * 100_000, "recursion"),
        ("v.json", '{"model": {"type": "Other"}}', "can't use the tokenizer"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, contents, cause):
    with pytest.raises(glowbridge.ModelError, match=cause):
        read(tmp_path, name, contents)

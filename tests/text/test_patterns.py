"""Regular expressions split and replace as in the library, in linear time, or are refused."""

import itertools

import pytest
from support.tokenizer_calls import Compiled
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from glowbridge.text.tokenizer import lower_tokenizer
from glowbridge.text.tokenizer.components import UnsupportedError
from glowbridge.verify.text.tokenizer import tokens_of

BEHAVIORS = ("removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous")
PATTERNS = (
    r"a|ab|abb",
    r"(?:ab|a)(?:b |b)?",
    r"a+?b??|b{2,}?",
    r"(a|b)*b ",
    r"a{2}?b|b{,2} ",
    r"a{1,2}+b",
    r"a?+a|b*+ ",
    r"\A +| +\z",
    r"a+$|.b",
    r"(?i:A+)(?=[^a])|[[^a]&&[^b]]{2}",
)


def splitting(pattern, behavior="isolated", invert=False):
    library = Tokenizer(models.WordLevel({"?": 0}, "?"))
    library.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), behavior, invert)
    return library


def assert_same_on_short_texts(library):
    tokenizer = Compiled(library)
    for length in range(7):
        for text in map("".join, itertools.product("ab \n", repeat=length)):
            assert tokenizer.tokenize(text) == tokens_of(library.encode(text)), repr(text)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_matches_are_those_of_a_backtracking_search(pattern):
    assert_same_on_short_texts(splitting(pattern))


@pytest.mark.slow
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_each_behavior(behavior, invert):
    assert_same_on_short_texts(splitting("ab?", behavior, invert))


@pytest.mark.slow
def test_replacing_stripping_and_prepending():
    library = Tokenizer(models.BPE({c: index for index, c in enumerate("ab \nxy")}, []))
    steps = [normalizers.Strip(), normalizers.Replace("ab", "xyx"), normalizers.Prepend("yy")]
    library.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex("b+ "), "")])
    assert_same_on_short_texts(library)


@pytest.mark.slow
def test_searches_that_fail_late_take_linear_time():
    # Starting afresh at each character would take 10^12 steps.
    text = "a" * 1_500_000
    assert Compiled(splitting(r"(?:aa)+b|a+\n")).encode(text) == [0]


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", r"construct at '\\\\1'"),
        (r"(?<=a)b", r"construct at '\(\?<='"),
        (r"^a+", r"construct at '\^a\+'"),
        (r"\ba", r"construct at '\\\\ba'"),
        (r"\R", r"construct at '\\\\R'"),
        (r"a(?!bc)", "look-ahead of more than one"),
        (r"a*", "can be empty"),
        (r"(?:a?)+b", "repetition"),
        (r"(?:ab)++", "possessive"),
        (r"(?i:ss)", "another length"),
        ("a\U000f0001", "private"),
        (r"a\x{f0001}", "private"),
        (r"[ab]*a[ab]{12}", "over 2000 states"),
        (r"a{5000}", "over 2000 states"),
    ],
)
def test_any_other_pattern_is_refused_with_the_reason(pattern, reason):
    with pytest.raises(UnsupportedError, match=reason):
        lower_tokenizer(splitting(pattern))

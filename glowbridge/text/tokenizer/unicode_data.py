"""Derives Unicode tables by asking the `tokenizers` library what it does with each character.

Its components follow different versions of Unicode, and none follows Python's, so no table can be
taken from `unicodedata`.
"""

import itertools
from functools import cache

import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

# Every code point of the planes that hold characters. In the other ranges, the first code point
# stands for the rest.
POINTS = (
    *range(0xD800),
    *range(0xE000, 0x34001),
    *range(0xE0000, 0xE1001),
    *(0xF0000, 0xFFFFE, 0x100000, 0x10FFFE),
)
CHARACTERS = "".join(map(chr, POINTS))

# A table for `str.translate`: the characters that change, and what they become.
Replacements = dict[int, str]

_SEPARATOR = "\N{SNOWMAN}"  # No normalizer changes or produces this.
_FIRST_MARK, _LAST_MARK = "\u0334", "\u0345"  # the lowest and the highest combining class
_HANGUL = range(0xAC00, 0xD7A4)


def replacements(normalizer: normalizers.Normalizer) -> Replacements:
    """What a normalizer makes of each character alone. Hangul is left out, as C++ computes it."""
    alone = CHARACTERS.replace(_SEPARATOR, "")
    results = normalizer.normalize_str(_SEPARATOR.join(alone)).split(_SEPARATOR)
    return {
        ord(character): result
        for character, result in zip(alone, results, strict=True)
        if result != character and ord(character) not in _HANGUL
    }


@cache
def decompositions(*, compatible: bool) -> Replacements:
    """Each character's NFD decomposition or, if `compatible`, its NFKD one."""
    return replacements(normalizers.NFKD() if compatible else normalizers.NFD())


@cache
def mark_ranks() -> dict[str, int]:
    """Ranks the combining marks from 1, in the order of their canonical combining classes."""
    decompose, changing = normalizers.NFD().normalize_str, decompositions(compatible=False)
    stable = [chr(point) for point in POINTS if point not in changing and point not in _HANGUL]
    # Only a base character keeps these two marks from changing places.
    probed = decompose("".join(f"a{_LAST_MARK}{character}{_FIRST_MARK}" for character in stable))
    marks = [c for c, first in zip(stable, probed[1::4], strict=True) if first != _LAST_MARK]
    ordered = decompose("".join(marks))
    rises = (decompose(b + a) != b + a for a, b in itertools.pairwise(ordered))
    return dict(zip(ordered, itertools.accumulate(rises, initial=1), strict=True))


@cache
def composites() -> list[tuple[int, int, int]]:
    """Lists each pair of characters that NFC composes, with their composite."""
    compose = normalizers.NFC().normalize_str
    return sorted(
        (ord(compose(parts[:-1])), ord(parts[-1]), point)
        for point, parts in decompositions(compatible=False).items()
        if compose(parts) == chr(point)
    )


@cache
def members(character_class: str) -> frozenset[str]:
    """The characters that match a character class in the library's regular expressions."""
    keep = normalizers.Replace(Regex(f"[^{character_class}]+"), "")
    return frozenset(keep.normalize_str(CHARACTERS))


@cache
def matches(expression: str) -> np.ndarray:
    """For each of `POINTS`, whether it matches a regular expression for one character."""
    others = normalizers.Replace(Regex(f"(?:{expression})+"), "").normalize_str(CHARACTERS)
    points = np.frombuffer(CHARACTERS.encode("utf-32-le"), "<u4")
    return ~np.isin(points, np.frombuffer(others.encode("utf-32-le"), "<u4"), kind="table")


def is_listed(point: int) -> bool:
    """Whether tables can tell this code point from its neighbours."""
    return point < 0x34000 or 0xE0000 <= point < 0xE1000


def split_kinds(splitter: pre_tokenizers.PreTokenizer) -> list[int]:
    """Classifies each code point by how the pre-tokenizer splits around it.

    0 is dropped, 1 is a word of its own, 2 joins other copies of itself, and 3 joins a letter.
    """
    text = "".join(f"a{character}{character}" for character in CHARACTERS)
    spans = np.array([span for _, span in splitter.pre_tokenize_str(text)]).reshape(-1, 2)
    starts, ends = (np.bincount(side, minlength=len(text) + 1)[:-1] for side in spans.T)
    kept = np.cumsum(starts - ends)[1::3] > 0
    kinds: list[int] = np.select([~kept, starts[2::3] > 0, starts[1::3] > 0], [0, 1, 2], 3).tolist()
    return kinds

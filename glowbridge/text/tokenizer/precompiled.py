"""Lowers SentencePiece's precompiled normalizer to the stage in precompiled.hpp.

Its "charsmap" is the size of a trie, that trie as a Darts double array of 32-bit units, and the
replacements that the trie's values point to, each of which ends in a zero.
"""

import base64
from collections import Counter
from collections.abc import Collection
from functools import cache

import numpy as np
from tokenizers import normalizers

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.components import Component, UnsupportedError
from glowbridge.text.tokenizer.tables import Tables

_LONGEST_RULE = 5  # The library looks up no more bytes than this.
_MOST_PREFIXES = 1 << 17
_HAS_VALUE, _IS_VALUE = 1 << 8, 1 << 31  # bits of a unit
_HANGUL = r"[\x{1100}-\x{11ff}\x{a960}-\x{a97f}\x{ac00}-\x{d7ff}]"

# The flags of `Graphemes` in precompiled.hpp.
_CONTROL, _JOINS_PREVIOUS, _JOINS_NEXT, _PICTOGRAPH = 1, 2, 4, 8
_EXTENDS_EMOJI, _CONSONANT, _LINKER, _EXTENDS_CONJUNCT = 16, 32, 64, 128


def read_rules(part: Component) -> dict[str, str]:
    """Returns the rules that the library can apply: short ones that start with no other."""
    charsmap = base64.b64decode(part["precompiled_charsmap"])
    size = int.from_bytes(charsmap[:4], "little")
    try:
        units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
        results = charsmap[4 + size :] + b"\0"
        return {
            key.decode(): results[start : results.index(0, start)].decode()
            for key, start in _shortest_keys(units).items()
        }
    except (ValueError, IndexError) as error:
        raise UnsupportedError("a Precompiled normalizer whose table can't be read") from error


def precompiled_stage(rules: dict[str, str], tables: Tables) -> str:
    hangul = unicode_data.members(_HANGUL)
    if any(key[0] in hangul for key in rules):
        raise UnsupportedError("a Precompiled normalizer that replaces single Hangul letters")
    numbers = {result: number for number, result in enumerate(dict.fromkeys(rules.values()))}
    lexicon = tables.lexicon("Rules", {key: numbers[result] for key, result in rules.items()})
    results = tables.strings("Results", [result.encode() for result in numbers])
    return f"Precompiled<{lexicon}, {results}, {tables.ranges('Graphemes', _grapheme_kinds())}>"


def _shortest_keys(units: np.ndarray) -> dict[bytes, int]:
    """Walks the trie level by level, and stops at each key."""
    offsets = (units >> 10) << ((units & 1 << 9) >> 6)
    labels = units & (_IS_VALUE | 0xFF)
    # A node's child for a byte is at the node's base XOR that byte, and has the byte as its label.
    children: dict[int, list[tuple[bytes, int, bool]]] = {}
    for place in np.flatnonzero((labels > 0) & (labels < 256)).tolist():
        label, has_value = int(labels[place]), bool(units[place] & _HAS_VALUE)
        child = bytes([label]), place ^ int(offsets[place]), has_value
        children.setdefault(place ^ label, []).append(child)
    keys, level = {}, {b"": int(offsets[0])}
    for _ in range(_LONGEST_RULE):
        parents, level = level, {}
        for prefix, parent in parents.items():
            for byte, base, has_value in children.get(parent, ()):
                if has_value:
                    keys[prefix + byte] = int(units[base]) & ~_IS_VALUE
                else:
                    level[prefix + byte] = base
            if len(level) + len(keys) > _MOST_PREFIXES:
                raise UnsupportedError(f"a Precompiled normalizer of over {_MOST_PREFIXES} rules")
    return keys


@cache
def _grapheme_kinds() -> list[int]:
    """Asks the library how each character joins its neighbours in a grapheme cluster."""
    # Ideographs and syllables join nothing, and they are most of Unicode.
    skipped = unicode_data.members(r"\p{Han}&&\p{Lo}") | unicode_data.members(_HANGUL)
    characters = [
        c
        for c in unicode_data.CHARACTERS
        if c not in skipped and c not in "\r\n" and not "\U00020000" <= c < "\U000e0000"
    ]
    marks = _start_cluster(characters, "a{}", "a") - {"a"}
    bases = [character for character in characters if character not in marks]
    members = {
        _CONTROL: {"\r", "\n", *_start_cluster(bases, "{}\u0340\u0301", "\u0340")},
        _JOINS_PREVIOUS: marks,
        _JOINS_NEXT: _join(bases, "{}", "a"),
        _PICTOGRAPH: _join(bases, "{}\u200d", "\u2122"),
        _EXTENDS_EMOJI: _join(marks, "\u2764{}\u200d", "\u2122"),
        _CONSONANT: _join(bases, "{}\u094d", "\u0958"),
        _LINKER: _join(marks, "\u0915{}", "\u0958"),
        _EXTENDS_CONJUNCT: _join(marks, "\u0915\u094d{}", "\u0958"),
    }
    kinds: Counter[str] = Counter()
    for flag, flagged in members.items():
        kinds.update(dict.fromkeys(flagged, flag))
    return [kinds.get(character, 0) for character in unicode_data.CHARACTERS]


def _join(characters: Collection[str], before: str, key: str) -> set[str]:
    """The characters that, in place of `{}`, make `key` join the text `before` it."""
    return set(characters) - _start_cluster(characters, f"{before}{key}\u0301", key)


def _start_cluster(characters: Collection[str], text: str, key: str) -> set[str]:
    """The characters that, in place of `{}`, make the text's last cluster start with `key`."""
    results = _marking(key).normalize_str("\n".join(map(text.format, characters))).split("\n")
    return {c for c, result in zip(characters, results, strict=True) if result.endswith("\r")}


def _marking(key: str) -> normalizers.Normalizer:
    """A normalizer whose only rule replaces `key`, and so its short cluster, with a return."""
    data = key.encode()
    units = np.zeros(256 * (len(data) + 2), "<u4")
    units[0] = 256 << 10
    for depth, byte in enumerate(data, start=1):
        place, is_last = 256 * depth ^ byte, depth == len(data)
        units[place] = (place ^ 256 * (depth + 1)) << 10 | _HAS_VALUE * is_last | byte
    units[256 * (len(data) + 1)] = _IS_VALUE
    return normalizers.Precompiled(units.nbytes.to_bytes(4, "little") + units.tobytes() + b"\r\0")

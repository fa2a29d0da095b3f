"""Lowers a tokenizer's pre-tokenizer to the stages in split.hpp."""

import json
import re
from collections.abc import Iterator
from functools import cache

from tokenizers import pre_tokenizers

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.components import Component, UnsupportedError
from glowbridge.text.tokenizer.tables import Tables

_BY_KIND_OF_CHARACTER = (
    "BertPreTokenizer",
    "CharDelimiterSplit",
    "Digits",
    "Punctuation",
    "Split",
    "Whitespace",
    "WhitespaceSplit",
)
_ONE_CHARACTER = re.compile(r"|\.|\\\w|\\p\{\w+\}|\[[^\[\]]+\]")
_ALONE = 1

# GPT-2's `bytes_to_unicode`: a printable Latin-1 byte stands for itself, and the others are
# numbered from 256.
_HIDDEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BYTES_TO_UNICODE = [256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte for byte in range(256)]


def pre_tokenizer_stages(part: Component, tables: Tables) -> Iterator[str]:
    """Yields the C++ stages for one pre-tokenizer, and adds their tables to `tables`."""
    kind = part["type"]
    if kind == "ByteLevel":
        if part["add_prefix_space"]:
            yield "LeadingSpace"
        if part["use_regex"]:
            yield f"SplitLikeGpt2<{tables.ranges('Kinds', _gpt2_kinds())}>"
        yield f"SpellBytes<{tables.array('BytesToUnicode', 'uint16_t', BYTES_TO_UNICODE)}>"
    elif kind == "FixedLength" and part["length"] == 1:
        yield f"Split<{tables.ranges('Kinds', [_ALONE] * len(unicode_data.POINTS))}>"
    elif kind in _BY_KIND_OF_CHARACTER:
        _check_by_character(part)
        yield f"Split<{tables.ranges('Kinds', _kinds(json.dumps(part)))}>"
    else:
        raise UnsupportedError(f"the pre-tokenizer {kind}")


def _check_by_character(part: Component) -> None:
    """Raises unless the pre-tokenizer splits by looking at one character at a time."""
    name = f"the pre-tokenizer {part['type']}"
    if part.get("behavior", "").startswith("Merged"):
        raise UnsupportedError(f"{name} with the behavior {part['behavior']}")
    for syntax, pattern in part.get("pattern", {}).items():
        if not (len(pattern) <= 1 if syntax == "String" else _ONE_CHARACTER.fullmatch(pattern)):
            raise UnsupportedError(f"{name} with a pattern of more than one character")


@cache
def _kinds(description: str) -> list[int]:
    splitter = pre_tokenizers.Whitespace()
    # `tokenizers` has no other way to load one component.
    splitter.__setstate__(description.encode())
    return unicode_data.split_kinds(splitter)


def _gpt2_kinds() -> Iterator[int]:
    classes = enumerate((r"\s", r"\p{L}", r"\p{N}"), start=1)
    kinds = {member: kind for kind, name in classes for member in unicode_data.members(name)}
    return (kinds.get(character, 0) for character in unicode_data.CHARACTERS)

"""Lowers a tokenizer's pre-tokenizer to the stages in split.hpp and patterns.hpp."""

import json
import re
from collections.abc import Iterator
from functools import cache

from tokenizers import pre_tokenizers

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.automata import LOOKAHEAD, search_stage
from glowbridge.text.tokenizer.components import Component, Stage, UnsupportedError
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
_ONE_CHARACTER = re.compile(r"|\.|\\[dDsSwWhHtnrfvae]|\\p\{\w+\}|\[[^\[\]]+\]")
_ALONE = 1

# GPT-2's `bytes_to_unicode`: a printable Latin-1 byte stands for itself, and the others are
# numbered from 256.
_HIDDEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BYTES_TO_UNICODE = [256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte for byte in range(256)]


def pre_tokenizer_stages(part: Component, tables: Tables) -> Iterator[Stage]:
    """Yields the C++ stages for one pre-tokenizer, and adds their tables to `tables`."""
    kind = part["type"]
    if kind == "ByteLevel":
        if part["add_prefix_space"]:
            yield Stage("LeadingSpace", added=1)
        if part["use_regex"]:
            yield Stage(f"SplitLikeGpt2<{tables.ranges('Kinds', _gpt2_kinds())}>")
        yield Stage(
            f"SpellBytes<{tables.array('BytesToUnicode', 'uint16_t', BYTES_TO_UNICODE)}>", 2
        )
    elif kind == "Metaspace":
        marker, scheme = part["replacement"], part["prepend_scheme"].capitalize()
        arguments = f"{ord(marker):#x}, PrependScheme::k{scheme}, {str(part['split']).lower()}"
        yield Stage(f"Metaspace<{arguments}>", len(marker.encode()), added=1)
    elif kind == "FixedLength" and part["length"] == 1:
        yield Stage(f"Split<{tables.ranges('Kinds', [_ALONE] * len(unicode_data.POINTS))}>")
    elif kind in _BY_KIND_OF_CHARACTER and _splits_by_character(part):
        yield Stage(f"Split<{tables.ranges('Kinds', _kinds(json.dumps(part)))}>")
    elif kind == "Split":
        action = f"Delimit<Behavior::k{part['behavior']}, {str(part['invert']).lower()}>"
        yield Stage(search_stage(part["pattern"], action, tables), added=LOOKAHEAD)
    else:
        behavior = f" with the behavior {part['behavior']}" if "behavior" in part else ""
        raise UnsupportedError(f"the pre-tokenizer {kind}{behavior}")


def _splits_by_character(part: Component) -> bool:
    """Whether it looks at one character at a time, and so needs no workspace."""
    return not part.get("behavior", "").startswith("Merged") and all(
        len(pattern) <= 1 if syntax == "String" else _ONE_CHARACTER.fullmatch(pattern)
        for syntax, pattern in part.get("pattern", {}).items()
    )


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

"""Lowers a whole tokenizer to a chain of C++ stages, in the order that `tokenizers` uses."""

import json
import math
from dataclasses import dataclass

from tokenizers import Tokenizer

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.components import (
    MAX_LOOKAHEAD,
    Component,
    Stage,
    UnsupportedError,
    flatten_sequence,
)
from glowbridge.text.tokenizer.models import model_stage
from glowbridge.text.tokenizer.normalizers import normalizer_stages
from glowbridge.text.tokenizer.post_processor import trimming
from glowbridge.text.tokenizer.pre_tokenizers import pre_tokenizer_stages
from glowbridge.text.tokenizer.tables import Tables

_SPECIAL = 1 << 30


@dataclass(frozen=True)
class Pipeline:
    """A tokenizer as C++ stages and the constant tables that they read."""

    stages: list[str]  # C++ types
    tables: Tables
    added: int  # the most bytes that the stages put around a word
    growth: int  # the most characters that a stage holds for each of those bytes and the word's
    trimming: str  # the C++ value that trims offsets


def lower_tokenizer(tokenizer: Tokenizer) -> Pipeline:
    """Lowers all but the post-processor and the decoder. Raises `UnsupportedError` if it can't."""
    description, tables = json.loads(tokenizer.to_str()), Tables()
    # The model comes first, since it is the likeliest to be refused and the rest takes seconds.
    model = model_stage(description["model"], tables)
    normalizing = list(normalizer_stages(description["normalizer"], tables))
    splitters = list(flatten_sequence(description["pre_tokenizer"], "pretokenizers"))
    added = description["added_tokens"]
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    stages = [
        *_added_tokens({t["content"]: t for t in added if not t["normalized"]}, tables),
        *normalizing,
        *_added_tokens({normalize(t["content"]): t for t in added if t["normalized"]}, tables),
        *(stage for splitter in splitters for stage in pre_tokenizer_stages(splitter, tables)),
    ]
    return Pipeline(
        [*(stage.type for stage in stages), model],
        tables,
        max(1, sum(stage.added for stage in stages)),
        _growth(stages, description["model"]),
        trimming(description["post_processor"], tokenizer, tables),
    )


def _growth(stages: list[Stage], model: Component) -> int:
    """Bounds the characters that one byte can become, or its bytes for BPE with byte fallback."""
    growing = [stage for stage in stages if stage.growth > 1]
    counts_bytes = model["type"] == "BPE" and model["byte_fallback"]
    # These two write one character, of several bytes, for each byte or space that they read.
    if growing and growing[-1].type.startswith(("SpellBytes", "Metaspace")) and not counts_bytes:
        growing.pop()
    return math.prod(stage.growth for stage in growing)


def _added_tokens(tokens: dict[str, Component], tables: Tables) -> list[Stage]:
    """The stage that matches these added tokens, with values encoded as added.hpp describes."""
    if not tokens:
        return []
    for text, token in tokens.items():
        name = f"the added token {token['content']!r:.60}"
        if token["single_word"]:
            raise UnsupportedError(f"single_word on {name}")
        if not 0 < len(text) <= MAX_LOOKAHEAD:
            raise UnsupportedError(f"{name}, which normalizes to {len(text)} characters")
    values = {
        text: 4 * t["id"] + t["lstrip"] + 2 * t["rstrip"] + _SPECIAL * t["special"]
        for text, t in tokens.items()
    }
    strips = any(value % 4 for value in values.values())
    spaces = unicode_data.members(r"\s") if strips else frozenset()
    lexicon = tables.lexicon("Added", values)
    ranges = tables.ranges("Spaces", (int(c in spaces) for c in unicode_data.CHARACTERS))
    return [Stage(f"AddedTokens<{lexicon}, {max(map(len, tokens))}, {ranges}>")]

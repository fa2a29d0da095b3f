"""A whole tokenizer as a chain of C++ stages."""

import json
from dataclasses import dataclass

from tokenizers import Tokenizer

from glowbridge.text.tokenizer import probing
from glowbridge.text.tokenizer.normalizers import normalizer_stages
from glowbridge.text.tokenizer.parts import LONGEST_LOOKAHEAD, Part, UnsupportedError, flattened
from glowbridge.text.tokenizer.splitters import splitter_stages
from glowbridge.text.tokenizer.tables import Tables
from glowbridge.text.tokenizer.word_models import word_model


@dataclass(frozen=True)
class Translation:
    stages: list[str]  # C++ types
    tables: Tables  # that they name
    pieces_per_byte: int  # of workspace, for the longest word; 0 when the model needs none


def translate(library: Tokenizer) -> Translation:
    description, tables = json.loads(library.to_str()), Tables()
    # First, since it is the likeliest refusal and the rest takes seconds.
    model = word_model(description["model"], tables)
    normalizing, growth = normalizer_stages(description["normalizer"], tables)
    splitters = list(flattened(description["pre_tokenizer"], "pretokenizers"))
    added = description["added_tokens"]
    normalize = library.normalizer.normalize_str if library.normalizer else str
    stages = [
        *_added_tokens({t["content"]: t for t in added if not t["normalized"]}, tables),
        *normalizing,
        *_added_tokens({normalize(t["content"]): t for t in added if t["normalized"]}, tables),
        *(stage for splitter in splitters for stage in splitter_stages(splitter, tables)),
        model,
    ]
    # Each stand-in for a byte is itself up to two bytes to a second byte-level stage.
    growth <<= max(0, sum(splitter["type"] == "ByteLevel" for splitter in splitters) - 1)
    is_bpe = description["model"]["type"] == "BPE"
    return Translation(stages, tables, growth if is_bpe else 0)


def _added_tokens(tokens: dict[str, Part], tables: Tables) -> list[str]:
    if not tokens:
        return []
    for text, token in tokens.items():
        name = f"the added token {token['content']!r:.60}"
        if token["single_word"]:
            raise UnsupportedError(f"single_word on {name}")
        if not 0 < len(text) <= LONGEST_LOOKAHEAD:
            raise UnsupportedError(f"{name}, which normalizes to {len(text)} characters")
    values = {text: 4 * t["id"] + t["lstrip"] + 2 * t["rstrip"] for text, t in tokens.items()}
    strips = any(value % 4 for value in values.values())
    spaces = probing.members(r"\s") if strips else frozenset()
    lexicon = tables.lexicon("Added", values)
    ranges = tables.ranges("Spaces", (int(c in spaces) for c in probing.CHARACTERS))
    return [f"AddedTokens<{lexicon}, {max(map(len, tokens))}, {ranges}>"]

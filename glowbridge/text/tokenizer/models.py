"""Lowers a tokenizer's model to its stage in words.hpp, bpe.hpp or unigram.hpp."""

import re

from glowbridge.text.tokenizer.components import MAX_LOOKAHEAD, Component, UnsupportedError
from glowbridge.text.tokenizer.tables import Tables

_NONE = 2**32 - 1
_UNKNOWN_PENALTY = 10  # An unknown character scores this much less than Unigram's worst piece.


def model_stage(model: Component, tables: Tables) -> str:
    """Returns the C++ type of the pipeline's last stage, and adds its tables to `tables`."""
    kind = model["type"]
    if kind not in _MODELS:
        raise UnsupportedError(f"the model {kind}")
    return _MODELS[kind](model, tables)


def _unknown(model: Component) -> int | str:
    unknown: int | str = model["vocab"].get(model["unk_token"], "kNone")
    return unknown


def _word_level(model: Component, tables: Tables) -> str:
    return f"WordLevel<{tables.lexicon('Vocabulary', model['vocab'])}, {_unknown(model)}>"


def _word_piece(model: Component, tables: Tables) -> str:
    longest = model["max_input_chars_per_word"]
    if longest > MAX_LOOKAHEAD:
        raise UnsupportedError(f"WordPiece's max_input_chars_per_word above {MAX_LOOKAHEAD}")
    vocabulary = tables.lexicon("Vocabulary", model["vocab"])
    marker = tables.text("Marker", model["continuing_subword_prefix"])
    return f"WordPiece<{vocabulary}, {_unknown(model)}, {marker}, {longest}>"


def _bpe(model: Component, tables: Tables) -> str:
    ids, whole_words = model["vocab"], model["ignore_merges"]
    prefix, suffix = model["continuing_subword_prefix"] or "", model["end_of_word_suffix"] or ""
    if model["dropout"]:
        raise UnsupportedError("BPE's dropout")
    if model["byte_fallback"] and (prefix or suffix):
        raise UnsupportedError("BPE's byte_fallback together with a word prefix or suffix")
    if model["unk_token"] is not None and model["unk_token"] not in ids:
        raise UnsupportedError("a BPE unk_token that is not in the vocabulary")
    merges = [
        (ids[left], ids[right], rank, ids[left + right[len(prefix) :]])
        for rank, (left, right) in enumerate(model["merges"])
    ]
    element = "uint16_t" if max(len(merges), *ids.values(), 0) < 1 << 16 else "uint32_t"
    character = re.compile(f"(?s)({re.escape(prefix)})?.({re.escape(suffix)})?")
    looked_up = {t: index for t, index in ids.items() if whole_words or character.fullmatch(t)}
    arguments = (
        tables.lexicon("Vocabulary", looked_up),
        tables.pairs("Merges", element, 4, merges),
        _unknown(model),
        str(model["fuse_unk"]).lower(),
        str(whole_words).lower(),
        _byte_fallback(model, ids, tables),
        tables.text("Prefix", prefix) if prefix else "kNoText",
        tables.text("Suffix", suffix) if suffix else "kNoText",
    )
    return f"BytePairs<{', '.join(map(str, arguments))}>"


def _unigram(model: Component, tables: Tables) -> str:
    ids = {piece: index for index, (piece, _) in enumerate(model["vocab"])}
    scores = [score for _, score in model["vocab"]]
    if None in scores:  # This is how the library writes them.
        raise UnsupportedError("a Unigram score that is infinite or not a number")
    scores.append(min(scores, default=0.0) - _UNKNOWN_PENALTY)
    arguments = (
        tables.lexicon("Vocabulary", ids),
        tables.array("Scores", "double", scores),
        len(model["vocab"]),
        "kNone" if model["unk_id"] is None else model["unk_id"],
        _byte_fallback(model, ids, tables),
    )
    return f"Unigram<{', '.join(map(str, arguments))}>"


def _byte_fallback(model: Component, ids: dict[str, int], tables: Tables) -> str:
    if not model["byte_fallback"]:
        return "kNoByteFallback"
    tokens = (ids.get(f"<0x{byte:02X}>", _NONE) for byte in range(256))
    return tables.record("Bytes", "ByteFallback", tables.array("ByteIds", "uint32_t", tokens))


_MODELS = {"WordLevel": _word_level, "WordPiece": _word_piece, "BPE": _bpe, "Unigram": _unigram}

"""Lowers a tokenizer's model (WordLevel, WordPiece or BPE) to its stage in words.hpp or bpe.hpp."""

from glowbridge.text.tokenizer.components import MAX_LOOKAHEAD, Component, UnsupportedError
from glowbridge.text.tokenizer.tables import Tables

_BPE_OPTIONS = ("dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")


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
    marker = tables.array("Marker", "uint32_t", [*map(ord, model["continuing_subword_prefix"]), 0])
    return f"WordPiece<{vocabulary}, {_unknown(model)}, {marker}, {longest}>"


def _bpe(model: Component, tables: Tables) -> str:
    ids, whole_words = model["vocab"], model["ignore_merges"]
    for option in _BPE_OPTIONS:
        if model[option]:
            raise UnsupportedError(f"BPE's {option}")
    if model["unk_token"] is not None and model["unk_token"] not in ids:
        raise UnsupportedError("a BPE unk_token that is not in the vocabulary")
    merges = [
        (ids[left], ids[right], rank, ids[left + right])
        for rank, (left, right) in enumerate(model["merges"])
    ]
    element = "uint16_t" if max(len(merges), *ids.values(), 0) < 1 << 16 else "uint32_t"
    looked_up = {token: index for token, index in ids.items() if whole_words or len(token) == 1}
    arguments = (
        tables.lexicon("Vocabulary", looked_up),
        tables.pairs("Merges", element, 4, merges),
        _unknown(model),
        str(model["fuse_unk"]).lower(),
        str(whole_words).lower(),
    )
    return f"BytePairs<{', '.join(map(str, arguments))}>"


_MODELS = {"WordLevel": _word_level, "WordPiece": _word_piece, "BPE": _bpe}

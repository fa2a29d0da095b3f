"""Lowers a tokenizer's normalizer to the stages in normalize.hpp.

Consecutive per-character mappings, such as lowercasing and stripping accents, are fused into one
table. Only a Unicode normalization form needs other stages, to reorder and compose marks.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import normalizers

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.components import Component, UnsupportedError, flatten_sequence
from glowbridge.text.tokenizer.tables import Tables
from glowbridge.text.tokenizer.unicode_data import Replacements

_CHARACTER_BY_CHARACTER = ("Lowercase", "StripAccents", "Nmt")
_FORMS = ("NFD", "NFKD", "NFC", "NFKC")
_HANGUL_GROWTH = 3


@dataclass(frozen=True)
class _Marks:
    """The part of a normalization form after decomposition: reordering marks, and composing."""

    compose: bool


def normalizer_stages(normalizer: Component | None, tables: Tables) -> tuple[list[str], int]:
    """Returns the C++ stages, and the largest factor by which they can grow a text in bytes."""
    # `marks[i]` comes between `changes[i]` and `changes[i + 1]`.
    changes: list[Replacements] = [{}]
    marks: list[_Marks] = []
    for part in flatten_sequence(normalizer, "normalizers"):
        for operation in _operations(part):
            if isinstance(operation, _Marks):
                marks.append(operation)
                changes.append({})
            else:
                changes[-1] = _compose(changes[-1], operation)
    for index, operation in enumerate(marks):
        if not operation.compose:
            _strip_early(changes, index)

    stages, growth = [], 1
    for change, then in zip(changes, [*marks, None], strict=True):
        if change:
            stages.append("Replace<{}, {}>".format(*tables.replacements("Change", change)))
            growth *= max(_growth(chr(point), result) for point, result in change.items())
        if then is not None:
            stages += _mark_stages(then, tables)
            growth *= _HANGUL_GROWTH
    return stages, growth


def _operations(part: Component) -> Iterator[Replacements | _Marks]:
    kind = part["type"]
    if kind in _CHARACTER_BY_CHARACTER:
        yield unicode_data.replacements(getattr(normalizers, kind)())
    elif kind in _FORMS:
        yield unicode_data.decompositions(compatible="K" in kind)
        yield _Marks(compose=kind.endswith("C"))
    elif kind == "BertNormalizer":
        lowercase = part["lowercase"]
        strip = lowercase if part["strip_accents"] is None else part["strip_accents"]
        cleaning = part["clean_text"], part["handle_chinese_chars"]
        yield unicode_data.replacements(normalizers.BertNormalizer(*cleaning, False, False))
        if strip:
            yield from _operations({"type": "NFD"})
        yield unicode_data.replacements(normalizers.BertNormalizer(False, False, strip, lowercase))
    else:
        raise UnsupportedError(f"the normalizer {kind}")


def _compose(first: Replacements, second: Replacements) -> Replacements:
    """The mapping that applies `first` and then `second`."""
    return second | {point: result.translate(second) for point, result in first.items()}


def _strip_early(changes: list[Replacements], index: int) -> None:
    """Drops marks before they are reordered, if the next mapping would drop them anyway.

    They then need no buffer, so a run of them can be of any length.
    """
    decomposed, following = unicode_data.decompositions(compatible=False), changes[index + 1]
    dropped = {
        ord(mark): "" for mark in unicode_data.mark_ranks() if following.get(ord(mark)) == ""
    }
    changes[index] = _compose(changes[index], dropped)
    changes[index + 1] = {p: result for p, result in following.items() if p not in decomposed}


def _growth(character: str, result: str) -> int:
    return max(1, -(-len(result.encode()) // len(character.encode())))


def _mark_stages(marks: _Marks, tables: Tables) -> list[str]:
    ranks = unicode_data.mark_ranks()
    classes = tables.ranges("MarkClasses", (ranks.get(c, 0) for c in unicode_data.CHARACTERS))
    stages = ["DecomposeHangul", f"OrderMarks<{classes}>"]
    if marks.compose:
        pairs = tables.pairs("Composites", "uint32_t", 3, unicode_data.composites())
        stages.append(f"Compose<{classes}, {pairs}>")
    return stages

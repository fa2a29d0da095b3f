"""A tokenizer's normalizer as stages of normalize.hpp."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import normalizers

from glowbridge.text.tokenizer import probing
from glowbridge.text.tokenizer.parts import Part, UnsupportedError, flattened
from glowbridge.text.tokenizer.probing import Replacements
from glowbridge.text.tokenizer.tables import Tables

_CHARACTER_BY_CHARACTER = ("Lowercase", "StripAccents", "Nmt")
_FORMS = ("NFD", "NFKD", "NFC", "NFKC")
_HANGUL_GROWTH = 3


@dataclass(frozen=True)
class _Marks:
    """What a normalization form does once it has decomposed each character."""

    compose: bool


def normalizer_stages(normalizer: Part | None, tables: Tables) -> tuple[list[str], int]:
    """The stages, and the most bytes that they make of one."""
    # Replacements, with what happens to the marks between each and the next.
    changes: list[Replacements] = [{}]
    marks: list[_Marks] = []
    for part in flattened(normalizer, "normalizers"):
        for step in _steps(part):
            if isinstance(step, _Marks):
                marks.append(step)
                changes.append({})
            else:
                changes[-1] = _one_after_another(changes[-1], step)
    for index, step in enumerate(marks):
        if not step.compose:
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


def _steps(part: Part) -> Iterator[Replacements | _Marks]:
    kind = part["type"]
    if kind in _CHARACTER_BY_CHARACTER:
        yield probing.replacements(getattr(normalizers, kind)())
    elif kind in _FORMS:
        yield probing.decompositions(compatible="K" in kind)
        yield _Marks(compose=kind.endswith("C"))
    elif kind == "BertNormalizer":
        lowercase = part["lowercase"]
        strip = lowercase if part["strip_accents"] is None else part["strip_accents"]
        cleaning = part["clean_text"], part["handle_chinese_chars"]
        yield probing.replacements(normalizers.BertNormalizer(*cleaning, False, False))
        if strip:
            yield from _steps({"type": "NFD"})
        yield probing.replacements(normalizers.BertNormalizer(False, False, strip, lowercase))
    else:
        raise UnsupportedError(f"the normalizer {kind}")


def _one_after_another(first: Replacements, second: Replacements) -> Replacements:
    return second | {point: result.translate(second) for point, result in first.items()}


def _strip_early(changes: list[Replacements], index: int) -> None:
    """Marks that are about to be dropped need no sorting, so a run of them can be of any length."""
    decomposed, following = probing.decompositions(compatible=False), changes[index + 1]
    doomed = {ord(mark): "" for mark in probing.mark_ranks() if following.get(ord(mark)) == ""}
    changes[index] = _one_after_another(changes[index], doomed)
    changes[index + 1] = {p: result for p, result in following.items() if p not in decomposed}


def _growth(character: str, result: str) -> int:
    return max(1, -(-len(result.encode()) // len(character.encode())))


def _mark_stages(marks: _Marks, tables: Tables) -> list[str]:
    ranks = probing.mark_ranks()
    classes = tables.ranges("MarkClasses", (ranks.get(c, 0) for c in probing.CHARACTERS))
    stages = ["DecomposeHangul", f"OrderMarks<{classes}>"]
    if marks.compose:
        pairs = tables.pairs("Composites", "uint32_t", 3, probing.composites())
        stages.append(f"Compose<{classes}, {pairs}>")
    return stages

"""Lowers a tokenizer's normalizer to the stages in normalize.hpp and its neighbours.

Consecutive per-character mappings, such as lowercasing and stripping accents, are fused into one
table. The other normalizers need stages of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import normalizers

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.automata import LOOKAHEAD, search_stage
from glowbridge.text.tokenizer.components import (
    Component,
    Stage,
    UnsupportedError,
    flatten_sequence,
)
from glowbridge.text.tokenizer.patterns import parse_pattern, shortest_match
from glowbridge.text.tokenizer.precompiled import precompiled_stage, read_rules
from glowbridge.text.tokenizer.tables import Tables
from glowbridge.text.tokenizer.unicode_data import Replacements

_CHARACTER_BY_CHARACTER = ("Lowercase", "StripAccents", "Nmt")
_FORMS = ("NFD", "NFKD", "NFC", "NFKC")
_HANGUL_GROWTH = 3


@dataclass(frozen=True)
class _Marks:
    """The part of a normalization form after decomposition: reordering marks, and composing."""

    compose: bool


def normalizer_stages(normalizer: Component | None, tables: Tables) -> Iterator[Stage]:
    """Yields the C++ stages, and adds their tables to `tables`."""
    # `others[i]` comes between `changes[i]` and `changes[i + 1]`.
    changes: list[Replacements] = [{}]
    others: list[_Marks | Stage] = []
    for part in flatten_sequence(normalizer, "normalizers"):
        for operation in _operations(part, tables):
            if isinstance(operation, dict):
                changes[-1] = _compose(changes[-1], operation)
            else:
                others.append(operation)
                changes.append({})
    for before, change in zip([None, *others], changes, strict=True):
        if isinstance(before, _Marks):
            yield from _mark_stages(before, change, tables)
            if not before.compose:  # No character that decomposes is left.
                gone = unicode_data.decompositions(compatible=False)
                change = {point: result for point, result in change.items() if point not in gone}
        elif before is not None:
            yield before
        if change:
            growth = max(_growth(chr(point), result) for point, result in change.items())
            yield Stage("Replace<{}, {}>".format(*tables.replacements("Change", change)), growth)


def _operations(part: Component, tables: Tables) -> Iterator[Replacements | _Marks | Stage]:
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
            yield from _operations({"type": "NFD"}, tables)
        yield unicode_data.replacements(normalizers.BertNormalizer(False, False, strip, lowercase))
    elif kind == "Precompiled":
        if rules := read_rules(part):
            yield Stage(precompiled_stage(rules, tables), max(map(_growth, rules, rules.values())))
    elif kind == "Replace":
        yield _substitution(part["pattern"], part["content"], tables)
    elif kind == "Strip":
        sides = [r"\A\s+"] * part["strip_left"] + [r"\s+\z"] * part["strip_right"]
        if sides:
            yield _substitution({"Regex": "|".join(sides)}, "", tables)
    elif kind == "Prepend":
        text = part["prepend"]
        yield Stage(f"Prepend<{tables.text('Prepended', text)}>", added=len(text.encode()))
    else:
        raise UnsupportedError(f"the normalizer {kind}")


def _compose(first: Replacements, second: Replacements) -> Replacements:
    """The mapping that applies `first` and then `second`."""
    return second | {point: result.translate(second) for point, result in first.items()}


def _substitution(pattern: dict[str, str], content: str, tables: Tables) -> Stage:
    action = f"Substitute<{tables.text('Content', content)}>"
    growth = _growth(" " * shortest_match(parse_pattern(pattern)), content)
    return Stage(search_stage(pattern, action, tables), growth, LOOKAHEAD)


def _growth(original: str, result: str) -> int:
    return max(1, -(-len(result.encode()) // len(original.encode())))


def _mark_stages(marks: _Marks, following: Replacements, tables: Tables) -> Iterator[Stage]:
    ranks = unicode_data.mark_ranks()
    classes = tables.ranges("MarkClasses", (ranks.get(c, 0) for c in unicode_data.CHARACTERS))
    yield Stage("DecomposeHangul", _HANGUL_GROWTH)
    if marks.compose:
        pairs = tables.pairs("Composites", "uint32_t", 3, unicode_data.composites())
        yield Stage(f"OrderMarks<{classes}>")
        yield Stage(f"Compose<{classes}, {pairs}>")
    else:
        dropped = (int(c in ranks and following.get(ord(c)) == "") for c in unicode_data.CHARACTERS)
        yield Stage(f"OrderMarks<{classes}, {tables.ranges('DroppedMarks', dropped)}>")

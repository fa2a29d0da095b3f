"""Reduces a tokenizer's post-processor to the special tokens that it puts around texts."""

import json
from dataclasses import dataclass

from tokenizers import Tokenizer, models, processors

from glowbridge.text.tokenizer.components import Component, UnsupportedError, flatten_sequence
from glowbridge.text.tokenizer.tables import Tables

# These stand for the texts in a layout, as in pairs.hpp.
FIRST_TEXT, SECOND_TEXT = -1, -2
# Unicode's white space, which lacks four separators that Python counts, and ByteLevel's space.
_SPACES = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f")
_SPACES += "\u0120"


@dataclass(frozen=True)
class Template:
    """The ids before and after a text, such as those of [CLS] and [SEP]."""

    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    # For two texts, the id or the text at each place, with its type id. None without such a form.
    pair: tuple[tuple[int, int], ...] | None = None
    own: bool = True  # whether it is the tokenizer's own, to which no token has been added

    @property
    def single(self) -> tuple[tuple[int, int], ...]:
        """The layout of one text, in the form of `pair`."""
        return tuple((part, 0) for part in (*self.prefix, FIRST_TEXT, *self.suffix))

    @property
    def ids(self) -> tuple[int, ...]:
        return self.prefix + self.suffix

    def extended(self, start: int | None, end: int | None) -> "Template":
        """Adds `start` and `end` as the outermost tokens, unless they are there already."""
        prefix = self.prefix if start is None or start in self.prefix else (start, *self.prefix)
        suffix = self.suffix if end is None or end in self.suffix else (*self.suffix, end)
        return self if prefix + suffix == self.ids else Template(prefix, suffix, own=False)


def template_of(tokenizer: Tokenizer) -> Template:
    """Finds the template by running the post-processor on a text of one token."""
    probe = Tokenizer(models.WordLevel({"x": 0, "y": 1}, "x"))
    probe.post_processor = tokenizer.post_processor
    encoding = probe.encode("x")
    if encoding.special_tokens_mask.count(0) != 1 or any(encoding.type_ids):
        raise UnsupportedError("a post-processor that repeats the text or sets type ids")
    index = encoding.special_tokens_mask.index(0)
    return Template(tuple(encoding.ids[:index]), tuple(encoding.ids[index + 1 :]), _pair(probe))


def _pair(probe: Tokenizer) -> tuple[tuple[int, int], ...] | None:
    encoding = probe.encode("x", "y")
    parts = [
        index if special else (FIRST_TEXT, SECOND_TEXT)[index]
        for index, special in zip(encoding.ids, encoding.special_tokens_mask, strict=True)
    ]
    has_both = parts.count(FIRST_TEXT) == parts.count(SECOND_TEXT) == 1
    return tuple(zip(parts, encoding.type_ids, strict=True)) if has_both else None


def trimming(post_processor: Component | None, tokenizer: Tokenizer, tables: Tables) -> str:
    """Returns the C++ `Trimming` that leaves spaces out of offsets, if `trim_offsets` is set."""
    trimmer = _trimmer(post_processor)
    if trimmer is None:
        return "{}"
    kinds, kind_of = {(0, 0): 0}, {}
    for token, index in tokenizer.get_vocab().items():
        if any(spaces := (_leading_spaces(token), _leading_spaces(token[::-1]))):
            kind_of[index] = spaces
    for spaces in sorted(set(kind_of.values())):
        kinds[spaces] = len(kinds)
    size = max(kind_of, default=-1) + 1
    fields = (
        tables.array(
            "SpaceKinds", "uint16_t", (kinds[kind_of.get(i, (0, 0))] for i in range(size))
        ),
        size,
        tables.array("SpaceCounts", "uint32_t", (count for kind in kinds for count in kind)),
        str(trimmer["add_prefix_space"]).lower(),
    )
    return tables.record("Trimming", "Trimming", *fields)


def _trimmer(post_processor: Component | None) -> Component | None:
    parts = flatten_sequence(post_processor, "processors")
    return next((part for part in parts if part.get("trim_offsets")), None)


def _leading_spaces(token: str) -> int:
    return len(token) - len(token.lstrip(_SPACES))


def tokenizer_json(tokenizer: Tokenizer, template: Template) -> bytes:
    """The bundle's copy of the tokenizer: it applies `template`, and never pads or truncates."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    if not template.own:
        sides = {"opening": template.prefix, "closing": template.suffix}
        special = [
            {"id": side, "ids": list(ids), "tokens": [tokenizer.id_to_token(i) for i in ids]}
            for side, ids in sides.items()
        ]
        processor = processors.TemplateProcessing("opening $A closing", special_tokens=special)
        if trimmer := _trimmer(json.loads(copy.to_str())["post_processor"]):
            trim = processors.ByteLevel(add_prefix_space=trimmer["add_prefix_space"])
            copy.post_processor = processors.Sequence([trim, processor])
        else:
            copy.post_processor = processor
    return copy.to_str().encode()

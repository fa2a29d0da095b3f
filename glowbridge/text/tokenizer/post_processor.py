"""Reduces a tokenizer's post-processor to the special tokens that it puts around a text."""

from dataclasses import dataclass

from tokenizers import Tokenizer, models, processors

from glowbridge.text.tokenizer.components import UnsupportedError


@dataclass(frozen=True)
class Template:
    """The ids before and after a text, such as those of [CLS] and [SEP]."""

    prefix: tuple[int, ...]
    suffix: tuple[int, ...]

    @property
    def ids(self) -> tuple[int, ...]:
        return self.prefix + self.suffix

    def extended(self, start: int | None, end: int | None) -> "Template":
        """Adds `start` and `end` as the outermost tokens, unless they are there already."""
        return Template(
            self.prefix if start is None or start in self.prefix else (start, *self.prefix),
            self.suffix if end is None or end in self.suffix else (*self.suffix, end),
        )


def template_of(tokenizer: Tokenizer) -> Template:
    """Finds the template by running the post-processor on a text of one token."""
    probe = Tokenizer(models.WordLevel({"x": 0}, "x"))
    probe.post_processor = tokenizer.post_processor
    encoding = probe.encode("x")
    if encoding.special_tokens_mask.count(0) != 1 or any(encoding.type_ids):
        raise UnsupportedError("a post-processor that repeats the text or sets type ids")
    index = encoding.special_tokens_mask.index(0)
    return Template(tuple(encoding.ids[:index]), tuple(encoding.ids[index + 1 :]))


def tokenizer_json(tokenizer: Tokenizer, template: Template) -> bytes:
    """The bundle's copy of the tokenizer: it applies `template`, and never pads or truncates."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    if template != template_of(tokenizer):
        sides = {"opening": template.prefix, "closing": template.suffix}
        special = [
            {"id": side, "ids": list(ids), "tokens": [tokenizer.id_to_token(i) for i in ids]}
            for side, ids in sides.items()
        ]
        copy.post_processor = processors.TemplateProcessing(
            single="opening $A closing", special_tokens=special
        )
    return copy.to_str().encode()

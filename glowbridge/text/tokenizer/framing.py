"""The tokens that a tokenizer puts before and after a text."""

from dataclasses import dataclass

from tokenizers import Tokenizer, models, processors

from glowbridge.text.tokenizer.parts import UnsupportedError


@dataclass(frozen=True)
class Frame:
    opening: tuple[int, ...]
    closing: tuple[int, ...]

    def extended(self, start: int | None, end: int | None) -> "Frame":
        """With these tokens outermost, unless they are there already."""
        return Frame(
            self.opening if start is None or start in self.opening else (start, *self.opening),
            self.closing if end is None or end in self.closing else (*self.closing, end),
        )


def frame_of(library: Tokenizer) -> Frame:
    probe = Tokenizer(models.WordLevel({"x": 0}, "x"))
    probe.post_processor = library.post_processor
    encoding = probe.encode("x")
    if encoding.special_tokens_mask.count(0) != 1 or any(encoding.type_ids):
        raise UnsupportedError("a post-processor that repeats the text or sets type ids")
    place = encoding.special_tokens_mask.index(0)
    return Frame(tuple(encoding.ids[:place]), tuple(encoding.ids[place + 1 :]))


def framed(library: Tokenizer, frame: Frame) -> Tokenizer:
    """A copy that adds this frame, and neither pads nor truncates."""
    copy = Tokenizer.from_str(library.to_str())
    copy.no_padding()
    copy.no_truncation()
    if frame != frame_of(library):
        sides = {"opening": frame.opening, "closing": frame.closing}
        special = [
            {"id": side, "ids": list(ids), "tokens": [library.id_to_token(i) for i in ids]}
            for side, ids in sides.items()
        ]
        copy.post_processor = processors.TemplateProcessing(
            single="opening $A closing", special_tokens=special
        )
    return copy

"""The options that give a bundle a tokenizer, and say how text is fed to the model's inputs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from glowbridge.options.table import option, parse_fields, reject_if_set
from glowbridge.options.values import PATH, TOKENIZER, assignments

Split = Literal["characters", "words"]
Side = Literal["left", "right"]
ROLES = (
    "tokens, mask, padding-mask, additive-mask, zeros, type-ids, positions:FIRST, length, "
    "last-index or encoder:NAME"
)
_ROLE = re.compile(
    r"tokens|mask|padding-mask|additive-mask(:-\d{1,30}(e\d)?)?|zeros|type-ids|positions:\d{1,9}"
    r"|length|last-index|encoder:.+",
    re.ASCII | re.DOTALL,
)


@dataclass(frozen=True)
class Role:
    """What `--text-input NAME=ROLE` fills an input with, such as tokens or a mask."""

    kind: str
    argument: str = ""

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str) or not _ROLE.fullmatch(text):
            raise ValueError(f"a role is one of {ROLES}")
        kind, _, argument = text.partition(":")
        return cls(kind, argument)

    def __str__(self) -> str:
        return f"{self.kind}:{self.argument}" if self.argument else self.kind

    @property
    def mask_values(self) -> tuple[float, float] | None:
        """The mask's values at a token and at padding, or None if the input is not a mask."""
        if self.kind == "additive-mask":
            return 0, float(self.argument) if self.argument else -math.inf
        return {"mask": (1, 0), "padding-mask": (0, 1)}.get(self.kind)

    @property
    def is_scalar(self) -> bool:
        """Whether the input holds one number for the text, and not one for each token."""
        return self.kind in ("length", "last-index")


@dataclass(frozen=True)
class TextTask:
    """What a Hugging Face folder says that its model does with a text."""

    method: Literal["embed", "classify", "tag"]
    output: str  # the output that the method reads
    prompt: str = ""  # It goes before each text.


@dataclass(frozen=True)
class EncoderInput:
    """What the encoder takes in a model that has both an encoder and a decoder."""

    name: str  # the input
    # The decoder starts from these. Where a place has several choices, it takes the likeliest.
    first_tokens: tuple[tuple[int, ...], ...]
    sampling_rate: int | None = None  # It is set if the input is audio, and not token ids.


@dataclass(frozen=True)
class TextOptions:
    PANEL: ClassVar = "Text"

    # The Python API also takes a tokenizer of `tokenizers` or `transformers`.
    tokenizer: object = option("--tokenizer FILE", "A tokenizer.json or a vocabulary.", TOKENIZER)
    split: Split | None = option("--split characters|words", "How a plain vocabulary reads a text.")
    unknown_token: str | None = option(
        "--unknown-token TOKEN", "Stands for what a plain vocabulary lacks."
    )
    start_token: str | None = option("--start-token TOKEN", "Begins each sequence.")
    end_token: str | None = option("--end-token TOKEN", "Ends each sequence; '' never stops.")
    pad_token: str | None = option("--pad-token TOKEN", "Pads a short text.")
    pad: Side | Literal["none"] | None = option(
        "--pad right|left|none", "Pad a short text, even if that changes its result."
    )
    truncate: Side | None = option("--truncate right|left", "Cut a text that is too long.")
    inputs: Mapping[str, Role] = option(
        "--text-input NAME=ROLE",
        "What an input gets, such as m=padding-mask.",
        assignments(Role.parse, f"mask=padding-mask, with one of {ROLES}"),
    )
    generation_config: Path | None = option(
        "--generation-config FILE", "Replaces the model's generation_config.json.", PATH
    )
    chat_template: Path | None = option(
        "--chat-template FILE", "Replaces the model's chat template, in Jinja.", PATH
    )
    encoder: Path | None = option("--encoder DIR", "The bundle that feeds this decoder.", PATH)
    task: TextTask | None = None
    source: EncoderInput | None = None

    def completed_by(self, own: "TextOptions | None") -> "TextOptions":
        """Fill in what the flags leave open from `own`, the options that came with the model."""
        own = own or TextOptions()
        if self.tokenizer is None and own.tokenizer is None:
            reject_if_set(TextOptions, vars(self), "needs --tokenizer FILE")
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(replace(own, **given), inputs={**own.inputs, **self.inputs})


def parse_text_options(given: Mapping[str, Any]) -> TextOptions | None:
    """Parse these options from the API's keywords. Return None if none of them is given."""
    options = TextOptions(**parse_fields(TextOptions, given))
    return None if options == TextOptions() else options

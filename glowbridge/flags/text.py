"""The flags that say how a bundle takes and gives text."""

import os
from pathlib import Path
from typing import Any, get_args

from glowbridge.bundle.text import ROLES, Role, Side
from glowbridge.errors import UsageError
from glowbridge.flags.model import Assignments, parse_assignments
from glowbridge.options import Split, TextOptions


def parse_text_flags(
    tokenizer: str | os.PathLike[str] | None,
    split: str | None,
    unknown_token: str | None,
    start_token: str | None,
    end_token: str | None,
    pad_token: str | None,
    pad: str | None,
    truncate: str | None,
    text_input: Assignments,
    encoder: str | os.PathLike[str] | None,
) -> TextOptions | None:
    if tokenizer is None:
        for name, value in dict(locals()).items():
            if value not in (None, [], {}):
                raise UsageError(f"--{name.replace('_', '-')} needs --tokenizer FILE")
        return None
    example = f"mask=padding-mask, with one of {ROLES}"
    return TextOptions(
        Path(tokenizer),
        split=_choice("--split", split, get_args(Split)),
        unknown_token=unknown_token,
        start_token=start_token,
        end_token=end_token,
        pad_token=pad_token,
        pad=_choice("--pad", pad, (*get_args(Side), "none")),
        truncate=_choice("--truncate", truncate, get_args(Side)),
        inputs=parse_assignments("--text-input", text_input, Role.parse, example),
        encoder=None if encoder is None else Path(encoder),
    )


def _choice(flag: str, value: str | None, choices: tuple[str, ...]) -> Any:
    if value is not None and value not in choices:
        raise UsageError(f"{flag} takes {' or '.join(choices)}, not {value!r}")
    return value

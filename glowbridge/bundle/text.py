"""What the writer and the readers of a text bundle share. interface.h gives C the same."""

from enum import IntEnum

DEFAULT_DECODING = {
    "max_tokens": 64,
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "seed": 0,
    "beams": 1,
    "length_penalty": 1,
}


class TextStatus(IntEnum):
    """What a text function returns, beside the entry point's codes."""

    INVALID_UTF8 = 16
    UNKNOWN_TEXT = 17
    EMPTY_TEXT = 18
    RUN_TOO_LONG = 19
    OUTPUT_TOO_SMALL = 20
    WORKSPACE_TOO_SMALL = 21
    INVALID_DECODING = 22
    TEXT_TOO_LONG = 23


def tokenizer_file(name: str) -> str:
    """Where the bundle called `name` keeps the tokenizer that its tables were made from."""
    return f"{name}.tokenizer.json"

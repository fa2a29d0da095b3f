"""The ctypes structures and status codes that the text functions' callers share."""

import ctypes
from typing import Any

import numpy as np

from glowbridge.bundle.compiled import Status
from glowbridge.bundle.text import TextStatus
from glowbridge.core.errors import InputError

_MESSAGES: dict[int, str] = {
    TextStatus.NO_PAIRS: "the bundle takes one text, and no pair",
    Status.INDEX_OUT_OF_RANGE: "the model found an index out of range; shorten the text",
    Status.CAPACITY_EXCEEDED: "the cache is full; shorten the text, lower --max-tokens, "
    "or compile with a larger --capacity",
    Status.DIVISION_BY_ZERO: "on this text, the model divides an integer by zero",
    TextStatus.BAD_SAMPLES: "the audio holds a NaN, or a value far outside -1 to 1; "
    "divide 16-bit samples by 32768",
    TextStatus.INVALID_UTF8: "the text is not valid UTF-8",
    TextStatus.UNKNOWN_TEXT: "the text holds something that is not in the vocabulary",
    TextStatus.EMPTY_TEXT: "the text is empty; the model needs at least one token",
    TextStatus.RUN_TOO_LONG: "the text has over 128 combining marks, or spaces to strip, in a row",
    TextStatus.OUTPUT_TOO_SMALL: "the result is too long; lower --max-tokens",
    TextStatus.WORKSPACE_TOO_SMALL: "there is too little memory; lower --beams or --max-tokens",
    TextStatus.TEXT_TOO_LONG: "the text has more tokens than the model takes; split it, "
    "or compile with a larger --capacity, --dim or --shape, "
    "or with --truncate right unless it is a translator",
    TextStatus.TEXT_TOO_SHORT: "the text has fewer tokens than the model takes, "
    "and the bundle doesn't pad it",
}


class Memory(ctypes.Structure):
    """Mirrors the C struct `glowbridge_parallel_memory`, and so `glowbridge_memory` too."""

    _fields_ = (
        ("weights", ctypes.c_void_p),
        ("mutable_region", ctypes.c_void_p),
        ("activations", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("workspace_size", ctypes.c_size_t),
        ("workers", ctypes.c_void_p),
    )

    def with_workspace(self, size: int) -> "Memory":
        """A copy that owns a new workspace of `size` bytes."""
        memory = Memory.from_buffer_copy(self)
        try:
            memory.block = block = np.empty(size, np.uint8)  # Pages that stay unused cost nothing.
        except (MemoryError, ValueError, OverflowError):
            raise InputError(_MESSAGES[TextStatus.WORKSPACE_TOO_SMALL]) from None
        memory.workspace, memory.workspace_size = block.ctypes.data, size
        return memory


class Message(ctypes.Structure):
    """Mirrors the C struct `glowbridge_message`."""

    _fields_ = (("role", ctypes.c_uint32), ("content", ctypes.c_char_p), ("size", ctypes.c_size_t))


class Prediction(ctypes.Structure):
    """Mirrors the C struct `glowbridge_prediction`."""

    _fields_ = (("token", ctypes.c_int32), ("probability", ctypes.c_float))


def call_size_function(function: Any, *arguments: Any) -> int:
    """Call a function that returns a `size_t`."""
    function.restype = ctypes.c_size_t
    return int(function(*arguments))


def as_utf8(text: str | bytes) -> bytes:
    """Encode a text. A lone surrogate, which is how Python holds a bad byte, stays invalid."""
    if not isinstance(text, str | bytes):
        raise InputError(f"a text is a str or bytes, not {type(text).__name__}")
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text


def check(status: int) -> None:
    """Raise `InputError` with an explanation unless `status` is success."""
    if status != Status.SUCCESS:
        raise InputError(_MESSAGES.get(status, f"the bundle returned the code {status}"))

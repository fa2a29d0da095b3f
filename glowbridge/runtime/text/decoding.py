"""Validates the decoding options of `generate` (sampling and beam search), and packs them for C."""

import ctypes
import numbers
from typing import Any

from glowbridge.bundle.text import DEFAULT_DECODING
from glowbridge.core.errors import UsageError

_LARGEST_COUNT = 2**32 - 1
_RANGES = {
    "max_tokens": (0, _LARGEST_COUNT),
    "temperature": (0.0, 1e30),
    "top_k": (0, _LARGEST_COUNT),
    "top_p": (1e-30, 1.0),
    "seed": (0, _LARGEST_COUNT),
    "beams": (1, 1024),
    "length_penalty": (-4.0, 4.0),
}


class Decoding(ctypes.Structure):
    """Mirrors the C struct `glowbridge_decoding`."""

    _fields_ = (
        ("max_tokens", ctypes.c_uint32),
        ("stop_token", ctypes.c_int32),
        ("temperature", ctypes.c_float),
        ("top_k", ctypes.c_uint32),
        ("top_p", ctypes.c_float),
        ("seed", ctypes.c_uint32),
        ("beams", ctypes.c_uint32),
        ("length_penalty", ctypes.c_float),
    )


def parse_decoding(stop_token: int | None, **given: Any) -> Decoding:
    """Check the options. None selects the default, and top-k or top-p turns sampling on."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        low, high = _RANGES[name]
        kind: Any = numbers.Integral if isinstance(low, int) else numbers.Real
        if not (isinstance(value, kind) and low <= value <= high):
            what = "whole number" if isinstance(low, int) else "number"
            flag = name.replace("_", "-")
            raise UsageError(f"--{flag} takes a {what} from {low} to {high}, not {value!r:.60}")
    if given.get("top_k", 0) != 0 or given.get("top_p", 1) != 1:
        given.setdefault("temperature", 1)
    if given.get("temperature") and given.get("beams", 1) > 1:
        raise UsageError("--beams searches, so it can't go with --temperature, --top-k or --top-p")
    return Decoding(stop_token=-1 if stop_token is None else stop_token, **DEFAULT_DECODING | given)

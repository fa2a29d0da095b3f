"""Validates the decoding settings that a caller gives, and packs them for C."""

import ctypes
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from glowbridge.bundle.generation import RANGES, Settings
from glowbridge.bundle.text import Text
from glowbridge.core.errors import GlowbridgeError, UsageError

TokenArray: TypeAlias = "ctypes.Array[ctypes.c_int32]"

_WORDS: dict[str, dict[str, object]] = {
    "early_stopping": {"true": True, "false": False, "never": "never"},
    "refill_beams": {"true": True, "false": False},
    "ignore_end": {"true": True, "false": False},
}
_SAMPLING_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}


class DecodingOptions(TypedDict, total=False):
    """The keywords of `generate` and `chat`. None selects the bundle's default."""

    min_tokens: int | None
    ignore_end: bool | None
    banned_tokens: Iterable[int] | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    refill_beams: bool | None


SETTING_NAMES = frozenset({"max_tokens", *DecodingOptions.__annotations__})


class Decoding(ctypes.Structure):
    """Mirrors the C struct `glowbridge_decoding`. An earlier release reads only its first part."""

    _fields_ = (
        ("max_tokens", ctypes.c_uint32),
        ("stop_token", ctypes.c_int32),
        ("temperature", ctypes.c_float),
        ("top_k", ctypes.c_uint32),
        ("top_p", ctypes.c_float),
        ("seed", ctypes.c_uint32),
        ("beams", ctypes.c_uint32),
        ("length_penalty", ctypes.c_float),
        ("min_tokens", ctypes.c_uint32),
        ("repetition_penalty", ctypes.c_float),
        ("no_repeat_ngram_size", ctypes.c_uint32),
        ("min_p", ctypes.c_float),
        ("early_stopping", ctypes.c_uint32),
        ("refill_beams", ctypes.c_uint32),
        ("banned_tokens", ctypes.POINTER(ctypes.c_int32)),
        ("banned_count", ctypes.c_size_t),
    )


def parse_decoding(text: Text, defaults: Settings, options: Mapping[str, Any]) -> Decoding:
    """Check the options, and fill in the rest from `defaults`.

    Whichever of sampling and beam search is asked for replaces the other as the default.
    `settings.hpp` does the same for the bundle's own program and module.
    """
    if unknown := options.keys() - SETTING_NAMES:
        raise TypeError(f"there is no decoding setting {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None}
    banned = token_array(given.pop("banned_tokens", ()), text.vocabulary, "--ban", UsageError)
    given = {name: _checked(name, value) for name, value in given.items()}
    stop = None if given.pop("ignore_end", False) else text.stop_token
    if any(given.get(name, off) != off for name, off in _SAMPLING_OFF.items()):
        given.setdefault("temperature", defaults.temperature or 1)
    if given.get("temperature"):
        if given.setdefault("beams", 1) > 1:
            raise UsageError(
                "--beams searches, so it can't go with --temperature, --top-k, --top-p or --min-p"
            )
    elif given.get("beams", 1) > 1:
        given["temperature"] = 0
    decoding = Decoding(
        stop_token=-1 if stop is None else stop,
        banned_tokens=banned,
        banned_count=len(banned),
        **defaults.model_copy(update=given).for_c(),
    )
    if text.generation is None:
        _check_is_known_to_earlier_releases(decoding)
    return decoding


def token_array(
    ids: Iterable[int], vocabulary: int, name: str, error: type[GlowbridgeError]
) -> TokenArray:
    """Check token ids, and copy them to a C array."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise error(f"{name} takes a list of token ids, not {ids!r:.60}")
    listed: Sequence[Any] = list(ids)
    for index in listed:
        if not (isinstance(index, numbers.Integral) and 0 <= int(index) < vocabulary):
            raise error(f"{name} takes token ids from 0 to {vocabulary - 1}, not {index!r:.60}")
    return (ctypes.c_int32 * len(listed))(*listed)


def _checked(name: str, value: Any) -> Any:
    flag = f"--{name.replace('_', '-')}"
    if words := _WORDS.get(name):
        if str(value).lower() not in words:
            raise UsageError(f"{flag} takes {' or '.join(words)}, not {value!r:.60}")
        return words[str(value).lower()]
    low, high = RANGES[name]
    kind: Any = numbers.Integral if isinstance(low, int) else numbers.Real
    if not (isinstance(value, kind) and low <= value <= high):
        what = "whole number" if isinstance(low, int) else "number"
        raise UsageError(f"{flag} takes a {what} from {low} to {high}, not {value!r:.60}")
    return value


def _check_is_known_to_earlier_releases(decoding: Decoding) -> None:
    """Raise if a setting lies past the end of their struct, where it would be ignored."""
    for name, plain in {**Settings().for_c(), "banned_count": 0}.items():
        is_new = getattr(Decoding, name).offset >= Decoding.min_tokens.offset
        if is_new and getattr(decoding, name) != plain:
            flag = "ban" if name == "banned_count" else name.replace("_", "-")
            raise UsageError(
                f"an earlier release wrote this bundle, which has no --{flag}; compile it again"
            )

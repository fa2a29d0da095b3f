"""Compiles a bundle's C++ tokenizer for the host, and calls it through ctypes.

It is portable C++, so it runs natively whatever the bundle's target is.
"""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import byref, c_size_t
from typing import Any, NamedTuple

from glowbridge.bundle.text import TextStatus
from glowbridge.core.errors import BundleError, InputError
from glowbridge.runtime.text.ffi import Memory, as_utf8, call_size_function, check
from glowbridge.runtime.text.sources import Sources


class Token(NamedTuple):
    """A token, and the slice `start:end` of the text that it came from."""

    id: int
    type_id: int
    special: bool  # The tokenizer put it around the texts, so its slice is empty.
    start: int
    end: int


class _Token(ctypes.Structure):
    """Mirrors the C struct `glowbridge_token`."""

    _fields_ = (
        ("id", ctypes.c_int32),
        ("type_id", ctypes.c_int32),
        ("special", ctypes.c_int32),
        ("text", ctypes.c_int32),
        ("start", c_size_t),
        ("end", c_size_t),
    )


class Tokenizer:
    def __init__(self, sources: Sources, name: str) -> None:
        self._name, self._library = name, sources.library([f"{name}.tokenizer.cpp"])

    @property
    def has_offsets(self) -> bool:
        """Whether it gives offsets and takes pairs, which a bundle of an older release doesn't."""
        return hasattr(self._library, f"{self._name}_tokenize")

    @property
    def takes_pairs(self) -> bool:
        return self.has_offsets and self._call("tokenize", _Token, b"", b"")[0] == 0

    def encode(self, text: str | bytes, pair: str | bytes | None = None) -> list[int]:
        if pair is not None:
            return [token.id for token in self.tokenize(text, pair)]
        status, ids = self.try_encode(as_utf8(text))
        self._check(status, text)
        return ids

    def tokenize(self, text: str | bytes, pair: str | bytes | None = None) -> list[Token]:
        """The tokens of a text or a pair. Their offsets index the `str` or `bytes` given."""
        if not self.has_offsets:
            raise BundleError(f"{self._name} is too old for pairs and offsets; compile it again")
        texts = [text] if pair is None else [text, pair]
        first, second = as_utf8(text), None if pair is None else as_utf8(pair)
        status, tokens = self._call("tokenize", _Token, first, second)
        self._check(status, *texts)
        indices = [character_indices(each) for each in texts]
        return [
            Token(
                t.id, t.type_id, bool(t.special), indices[t.text][t.start], indices[t.text][t.end]
            )
            for t in tokens
        ]

    def try_encode(self, data: bytes) -> tuple[int, list[int]]:
        """Return the status and the ids, without raising."""
        return self._call("encode", ctypes.c_int32, data)

    def _call(self, function: str, item: Any, *texts: bytes | None) -> tuple[int, list[Any]]:
        """Call a function that fills an array of `item`, again if that was too small."""
        sizes = [len(text or b"") for text in texts]
        measure = self._library[f"{self._name}_encode_workspace_size"]
        memory = Memory().with_workspace(call_size_function(measure, c_size_t(max(sizes))))
        arguments = [*itertools.chain(*zip(texts, map(c_size_t, sizes), strict=True))]
        fill, count = self._library[f"{self._name}_{function}"], c_size_t(sum(sizes))
        status: int = TextStatus.OUTPUT_TOO_SMALL
        while status == TextStatus.OUTPUT_TOO_SMALL:
            items = (item * count.value)()
            status = fill(byref(memory), *arguments, items, c_size_t(len(items)), byref(count))
        return status, items[: count.value]

    def _check(self, status: int, *texts: str | bytes) -> None:
        if status == TextStatus.UNKNOWN_TEXT:
            data = next(d for d in map(as_utf8, texts) if self.try_encode(d)[0] == status)
            raise InputError(
                f"the text holds {self._first_unknown(data)!r:.80}, which is not in the "
                "vocabulary, and there is no unknown token to stand for it"
            )
        check(status)

    def _first_unknown(self, data: bytes) -> str:
        """The first word that can't be encoded, or character in a character-level vocabulary."""

        def fails(piece: str) -> bool:
            return self.try_encode(piece.encode())[0] == TextStatus.UNKNOWN_TEXT

        text = data.decode(errors="replace")
        word = next(filter(fails, dict.fromkeys(text.split())), text)
        characters = dict.fromkeys(word)
        unknown = [*filter(fails, characters)]
        return unknown[0] if 0 < len(unknown) < len(characters) else word


def character_indices(text: str | bytes) -> Sequence[int]:
    """Maps each byte offset at which a character starts or ends to its index in `text`."""
    if isinstance(text, bytes) or text.isascii():
        return range(len(text) + 1)
    return [0, *itertools.accumulate(byte & 0xC0 != 0x80 for byte in text.encode())]

"""Compiles a bundle's C++ tokenizer for the host, and calls it through ctypes.

It is portable C++, so it runs natively whatever the bundle's target is.
"""

import ctypes
from ctypes import byref, c_size_t

from glowbridge.bundle.text import TextStatus
from glowbridge.core.errors import InputError
from glowbridge.runtime.text.ffi import Memory, as_utf8, call_size_function, check
from glowbridge.runtime.text.sources import Sources


class Tokenizer:
    def __init__(self, sources: Sources, name: str) -> None:
        library = sources.library([f"{name}.tokenizer.cpp"])
        self._encode = library[f"{name}_encode"]
        self._workspace_size = library[f"{name}_encode_workspace_size"]

    def encode(self, text: str | bytes) -> list[int]:
        data = as_utf8(text)
        status, ids = self.try_encode(data)
        if status == TextStatus.UNKNOWN_TEXT:
            raise InputError(
                f"the text holds {self._first_unknown(data)!r:.80}, which is not in the "
                "vocabulary, and there is no unknown token to stand for it"
            )
        check(status)
        return ids

    def try_encode(self, data: bytes) -> tuple[int, list[int]]:
        """Return the status and the ids, without raising."""
        size, count = c_size_t(len(data)), c_size_t(len(data))
        memory = Memory().with_workspace(call_size_function(self._workspace_size, size))
        status: int = TextStatus.OUTPUT_TOO_SMALL
        while status == TextStatus.OUTPUT_TOO_SMALL:
            ids = (ctypes.c_int32 * count.value)()
            status = self._encode(byref(memory), data, size, ids, c_size_t(len(ids)), byref(count))
        return status, ids[: count.value]

    def _first_unknown(self, data: bytes) -> str:
        """The first word that can't be encoded, or character in a character-level vocabulary."""

        def fails(piece: str) -> bool:
            return self.try_encode(piece.encode())[0] == TextStatus.UNKNOWN_TEXT

        text = data.decode(errors="replace")
        word = next(filter(fails, dict.fromkeys(text.split())), text)
        characters = dict.fromkeys(word)
        unknown = [*filter(fails, characters)]
        return unknown[0] if 0 < len(unknown) < len(characters) else word

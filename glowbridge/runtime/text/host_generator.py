"""Calls the functions of a bundle that generates natively in this process, through ctypes."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t
from queue import SimpleQueue

from glowbridge.runtime.text.decoding import Decoding, TokenArray
from glowbridge.runtime.text.ffi import Prediction, call_size_function
from glowbridge.runtime.text.host import HostLoader

_Writer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, c_size_t)
_CONTINUE, _STOP = 0, -1


class HostGenerator:
    def __init__(self, loader: HostLoader) -> None:
        self._loader = loader

    def generate(self, prompt: bytes, decoding: Decoding, write: Callable[[str], None]) -> int:
        size, settings = c_size_t(len(prompt)), byref(decoding)
        needed = self._size_of("generate", size, settings)
        return stream_text(
            lambda *writer: self._loader.call("generate", needed, prompt, size, settings, *writer),
            write,
        )

    def next_tokens(
        self, prompt: bytes, decoding: Decoding, count: int
    ) -> tuple[int, list[Prediction]]:
        size, best, found = c_size_t(len(prompt)), (Prediction * count)(), c_size_t()
        needed = self._size_of("generate", size, byref(decoding))
        banned = decoding.banned_tokens, c_size_t(decoding.banned_count)
        results = best, c_size_t(count), byref(found)
        status = self._loader.call("next_tokens", needed, prompt, size, *banned, *results)
        return status, best[: found.value]

    def decode(self, ids: TokenArray, write: Callable[[str], None], *, continues: bool) -> int:
        decode = self._loader.function("decode")
        return stream_text(
            lambda *writer: decode(ids, c_size_t(len(ids)), continues, *writer), write
        )

    def _size_of(self, function: str, *arguments: object) -> int:
        return call_size_function(self._loader.function(f"{function}_workspace_size"), *arguments)


def stream_text(call: Callable[..., int], write: Callable[[str], None]) -> int:
    """Run `call(writer, user)`, which calls a C function, and pass each character on to `write`."""
    characters: SimpleQueue[bytes | None] = SimpleQueue()
    reply = _CONTINUE

    def receive(_user: int, character: int, length: int) -> int:
        characters.put(ctypes.string_at(character, length))
        return reply

    # The C function runs in another thread, since no exception can pass through C, not even
    # Ctrl-C's.
    with ThreadPoolExecutor(1) as thread:
        try:
            status = thread.submit(call, _Writer(receive), None)
            status.add_done_callback(lambda _: characters.put(None))
            for character in iter(characters.get, None):
                write(character.decode())
        finally:
            reply = _STOP
    return status.result()

"""Calls the functions of a bundle that generates natively in this process, through ctypes."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t
from queue import SimpleQueue

from glowbridge.bundle.generation import LONGEST_CONVERSATION
from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.text import TextStatus
from glowbridge.runtime.text.decoding import Decoding, TokenArray
from glowbridge.runtime.text.ffi import Message, Prediction, call_size_function
from glowbridge.runtime.text.host import HostLoader
from glowbridge.runtime.text.messages import Messages

_Writer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, c_size_t)
_CONTINUE, _STOP = 0, -1


class HostGenerator:
    def __init__(self, loader: HostLoader, manifest: Manifest) -> None:
        assert manifest.text is not None
        self._loader, self._function = loader, manifest.text.main_method
        self._unit = ctypes.sizeof(ctypes.c_float) if manifest.text.transcribes else 1
        # This is room for a `NAME_conversation`: its three numbers, and its tokens.
        self._conversation = (
            ctypes.c_uint64 * (4 + max(manifest.capacity or 0, LONGEST_CONVERSATION) // 2)
        )()

    def generate(self, prompt: bytes, decoding: Decoding, write: Callable[[str], None]) -> int:
        """`prompt` is UTF-8, or float32 samples for a speech recognizer."""
        size, settings = c_size_t(len(prompt) // self._unit), byref(decoding)
        arguments = self._size_of("generate", size, settings), prompt, size, settings
        return stream_text(
            lambda *writer: self._loader.call(self._function, *arguments, *writer), write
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

    def chat(self, messages: Messages, decoding: Decoding, write: Callable[[str], None]) -> int:
        needed, given = self._prepare(messages, decoding)
        arguments = self._conversation, *given, byref(decoding)
        return stream_text(
            lambda *writer: self._loader.call("chat", needed, *arguments, *writer), write
        )

    def encode_chat(self, messages: Messages) -> tuple[int, list[int]]:
        (needed, given), total = self._prepare(messages, Decoding()), c_size_t()
        status: int = TextStatus.OUTPUT_TOO_SMALL
        while status == TextStatus.OUTPUT_TOO_SMALL:
            ids = (ctypes.c_int32 * total.value)()
            status = self._loader.call(
                "encode_chat", needed, *given, ids, c_size_t(len(ids)), byref(total)
            )
        return status, ids[:]

    def _prepare(self, messages: Messages, decoding: Decoding) -> tuple[int, tuple[object, ...]]:
        """Return the size of the workspace, and the C array of the messages with their count."""
        array = (Message * len(messages))(*[Message(role, x, len(x)) for role, x in messages])
        size, count = c_size_t(sum(len(text) for _, text in messages)), c_size_t(len(messages))
        return self._size_of("chat", size, count, byref(decoding)), (array, count)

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

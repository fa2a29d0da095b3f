"""Calls the functions of a bundle that generates under an emulator, through its own driver."""

import ctypes
import struct
from collections.abc import Callable
from enum import IntEnum

from glowbridge.bundle.manifest import Manifest
from glowbridge.runtime.text.decoding import Decoding, TokenArray
from glowbridge.runtime.text.emulated import EmulatedLoader
from glowbridge.runtime.text.ffi import Prediction
from glowbridge.runtime.text.messages import Messages

_TEXT_SIZE = 1 << 20  # The room for a generated text, in bytes.
_MESSAGE = struct.Struct("<II24x")  # Mirrors `Message` in generate_driver.cpp.
_SETTINGS_SIZE = Decoding.banned_tokens.offset


class _Function(IntEnum):
    GENERATE = 0
    NEXT_TOKENS = 1
    DECODE = 2
    CHAT = 3
    ENCODE_CHAT = 4


class _Request(ctypes.Structure):
    """Mirrors `Request` in generate_driver.cpp."""

    _fields_ = (
        ("function", ctypes.c_uint32),
        ("argument", ctypes.c_uint32),
        ("settings", ctypes.c_uint8 * _SETTINGS_SIZE),
        ("id_count", ctypes.c_uint32),
        ("message_count", ctypes.c_uint32),
        ("text_size", ctypes.c_uint32),
        ("output_size", ctypes.c_uint32),
        ("workspace_size", ctypes.c_uint32),
        ("padding", ctypes.c_uint32),
    )


class EmulatedGenerator:
    def __init__(self, loader: EmulatedLoader, manifest: Manifest) -> None:
        assert manifest.text is not None
        self._loader, self._start = loader, manifest.memory.mutable
        generation = manifest.text.generation
        chats = generation and generation.chat and not generation.chat.refusal
        self._macros = {"EXTENDED": int(bool(generation)), "CHATS": int(bool(chats))}
        self._macros["TRANSCRIBES"] = int(manifest.text.transcribes)

    def generate(self, prompt: bytes, decoding: Decoding, write: Callable[[str], None]) -> int:
        request = _request(_Function.GENERATE, decoding)
        status, _, output = self._call(request, _banned(decoding), prompt, _TEXT_SIZE)
        write(_text_in(output))
        return status

    def next_tokens(
        self, prompt: bytes, decoding: Decoding, count: int
    ) -> tuple[int, list[Prediction]]:
        request, best = _request(_Function.NEXT_TOKENS, decoding, count), Prediction * count
        status, count, output = self._call(request, _banned(decoding), prompt, ctypes.sizeof(best))
        return status, best.from_buffer_copy(output)[:count]

    def decode(self, ids: TokenArray, write: Callable[[str], None], *, continues: bool) -> int:
        request = _request(_Function.DECODE, Decoding(), continues)
        status, _, output = self._call(request, bytes(ids), b"", _TEXT_SIZE)
        write(_text_in(output))
        return status

    def chat(self, messages: Messages, decoding: Decoding, write: Callable[[str], None]) -> int:
        """Each call starts a new emulator, and so reads the whole conversation again."""
        request = _request(_Function.CHAT, decoding)
        status, _, output = self._call(request, _banned(decoding), messages, _TEXT_SIZE)
        write(_text_in(output))
        return status

    def encode_chat(self, messages: Messages) -> tuple[int, list[int]]:
        request = _request(_Function.ENCODE_CHAT, Decoding())
        status, count, output = self._call(request, b"", messages, _TEXT_SIZE)
        return status, memoryview(output).cast("i")[:count].tolist()

    def _call(
        self, request: _Request, ids: bytes, given: bytes | Messages, room: int
    ) -> tuple[int, int, bytes]:
        """Return the status, the count of results, and the `room` bytes of output."""
        messages = () if isinstance(given, bytes) else given
        text = given if isinstance(given, bytes) else b"".join(content for _, content in given)
        request.id_count, request.message_count = len(ids) // 4, len(messages)
        request.text_size, request.output_size = len(text), room
        headers = b"".join(_MESSAGE.pack(role, len(content)) for role, content in messages)
        data = _padded(ids) + headers + _padded(text)
        status, mutable = self._loader.call("generate_driver.cpp", request, data, self._macros)
        answer = _Request.from_buffer_copy(mutable.contents.data, self._start)
        start = self._start + ctypes.sizeof(request) + len(data)
        return status, answer.argument, mutable.contents[start : start + room].tobytes()


def _request(function: _Function, decoding: Decoding, argument: int = 0) -> _Request:
    return _Request(function, argument, tuple(bytes(decoding)[:_SETTINGS_SIZE]))


def _banned(decoding: Decoding) -> bytes:
    return ctypes.string_at(decoding.banned_tokens, 4 * decoding.banned_count)


def _padded(part: bytes) -> bytes:
    return part + bytes(-len(part) % 8)


def _text_in(output: bytes) -> str:
    """The text may hold zeros itself, but never the 0xFF that fills the rest of the region."""
    return output.rstrip(b"\xff")[:-1].decode()

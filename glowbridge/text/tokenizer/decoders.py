"""Applies a tokenizer's decoder to each token in advance, so that generation needs only a table.

What depends on a token's neighbours is left to detokenize.hpp, and marked in the table with bytes
that UTF-8 never uses.
"""

import json
import re

from tokenizers import Tokenizer, decoders

from glowbridge.text.tokenizer.components import Component, UnsupportedError, flatten_sequence
from glowbridge.text.tokenizer.pre_tokenizers import BYTES_TO_UNICODE

_AFTER_WORD, _FALLBACK_BYTE, _IF_FIRST, _SPACE_UNLESS_LAST = b"\xfc", b"\xfd", b"\xfe", b"\xff"
# A byte-level token's own byte of those values is replaced with another invalid one.
_BYTES = {chr(point): min(byte, 0xFB) for byte, point in enumerate(BYTES_TO_UNICODE)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_TOKEN_BY_TOKEN = ("Replace", "Strip", "Metaspace", "WordPiece")
_FIRST_TOKEN_DIFFERS = ("Metaspace", "WordPiece")


def decode_tokens(tokenizer: Tokenizer, size: int) -> tuple[list[bytes], bool]:
    """Returns the spelling of each token, and whether a text's first token loses its space.

    Special tokens and unused ids have an empty spelling.
    """
    description = json.loads(tokenizer.to_str())
    parts = list(flatten_sequence(description["decoder"], "decoders"))
    kinds = [part["type"] for part in parts]
    special = {token["id"] for token in description["added_tokens"] if token["special"]}
    tokens = ["" if i in special else tokenizer.id_to_token(i) or "" for i in range(size)]
    if description["decoder"] is None:
        return [f" {token}".encode() if token else b"" for token in tokens], True
    if kinds == ["ByteLevel"]:
        return list(map(_byte_level, tokens)), False
    if kinds == ["BPEDecoder"] and (suffix := parts[0]["suffix"]):
        ended = (token.encode().replace(suffix.encode(), _SPACE_UNLESS_LAST) for token in tokens)
        return [spelling and _AFTER_WORD + spelling for spelling in ended], True
    # The rest have the form: steps for each token, ByteFallback, Fuse, and then a Strip.
    strips = kinds[-2:] == ["Fuse", "Strip"] and parts[-1] == _STRIP_FIRST_SPACE
    steps = parts[:-1] if strips else parts
    _take_last(steps, "Fuse")
    has_bytes = _take_last(steps, "ByteFallback")
    differs = any(map(_treats_first_token_apart, steps))
    if any(step["type"] not in _TOKEN_BY_TOKEN for step in steps) or (strips and differs):
        raise UnsupportedError(f"the decoder {' + '.join(kinds)}")
    decoder = decoders.Sequence([])
    # `tokenizers` has no other way to load one component.
    decoder.__setstate__(json.dumps({"type": "Sequence", "decoders": steps}).encode())
    spellings = [
        _spelling(decoder, token, has_bytes=has_bytes, first_differs=differs) if token else b""
        for token in tokens
    ]
    return spellings, strips or differs


def _take_last(steps: list[Component], kind: str) -> bool:
    """Removes the last step if it is of this kind, and returns whether it was."""
    return bool(steps and steps[-1]["type"] == kind and steps.pop())


def _treats_first_token_apart(step: Component) -> bool:
    return step["type"] in _FIRST_TOKEN_DIFFERS and step.get("prepend_scheme") != "never"


def _spelling(
    decoder: decoders.Decoder, token: str, *, has_bytes: bool, first_differs: bool
) -> bytes:
    first: str = decoder.decode([token])
    later: str = decoder.decode([token, token])[len(first) :] if first_differs else first
    if has_bytes and (byte := _BYTE_TOKEN.fullmatch(later)):
        return _FALLBACK_BYTE + bytes.fromhex(byte[1])
    if first_differs and first != later.removeprefix(" "):
        return later.encode() + _IF_FIRST + first.encode()
    return later.encode()


def _byte_level(token: str) -> bytes:
    is_byte_level = _BYTES.keys() >= set(token)  # An added token may be plain text.
    return bytes(map(_BYTES.__getitem__, token)) if is_byte_level else token.encode()

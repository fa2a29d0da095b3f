"""Applies a tokenizer's decoder to each token in advance, so that generation needs only a table."""

import json

from tokenizers import Tokenizer

from glowbridge.text.tokenizer.components import UnsupportedError, flatten_sequence
from glowbridge.text.tokenizer.pre_tokenizers import BYTES_TO_UNICODE

_BYTES = {chr(point): byte for byte, point in enumerate(BYTES_TO_UNICODE)}


def decode_tokens(tokenizer: Tokenizer, size: int) -> tuple[list[bytes], bool]:
    """Returns the bytes that each token appends to a text, and whether spaces join the tokens.

    Special tokens and unused ids append nothing.
    """
    description = json.loads(tokenizer.to_str())
    decoders = [part["type"] for part in flatten_sequence(description["decoder"], "decoders")]
    special = {token["id"] for token in description["added_tokens"] if token["special"]}
    tokens = [None if index in special else tokenizer.id_to_token(index) for index in range(size)]
    if decoders == ["ByteLevel"]:
        return [_bytes(token or "") for token in tokens], False
    if decoders == ["Fuse"]:
        return [(token or "").encode() for token in tokens], False
    if decoders == ["WordPiece"]:
        decode = tokenizer.decoder.decode
        return [decode(["", token]).encode() if token else b"" for token in tokens], True
    if not decoders:
        return [f" {token}".encode() if token else b"" for token in tokens], True
    raise UnsupportedError(f"the decoder {' + '.join(decoders)}")


def _bytes(token: str) -> bytes:
    is_byte_level = _BYTES.keys() >= set(token)  # An added token may be plain text.
    return bytes(map(_BYTES.__getitem__, token)) if is_byte_level else token.encode()

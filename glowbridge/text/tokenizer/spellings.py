"""What each token adds to a generated text."""

import json

from tokenizers import Tokenizer

from glowbridge.text.tokenizer.parts import UnsupportedError, flattened
from glowbridge.text.tokenizer.splitters import STAND_INS

_BYTES = {chr(stand_in): byte for byte, stand_in in enumerate(STAND_INS)}


def spell_tokens(library: Tokenizer, size: int) -> tuple[list[bytes], bool]:
    """Each token's bytes after an earlier one, and whether a space joins tokens.

    Special tokens and unused ids spell nothing.
    """
    description = json.loads(library.to_str())
    decoders = [part["type"] for part in flattened(description["decoder"], "decoders")]
    special = {token["id"] for token in description["added_tokens"] if token["special"]}
    tokens = [None if index in special else library.id_to_token(index) for index in range(size)]
    if decoders == ["ByteLevel"]:
        return [_bytes(token or "") for token in tokens], False
    if decoders == ["Fuse"]:
        return [(token or "").encode() for token in tokens], False
    if decoders == ["WordPiece"]:
        decode = library.decoder.decode
        return [decode(["", token]).encode() if token else b"" for token in tokens], True
    if not decoders:
        return [f" {token}".encode() if token else b"" for token in tokens], True
    raise UnsupportedError(f"the decoder {' + '.join(decoders)}")


def _bytes(token: str) -> bytes:
    is_byte_level = _BYTES.keys() >= set(token)  # an added token need not be
    return bytes(map(_BYTES.__getitem__, token)) if is_byte_level else token.encode()

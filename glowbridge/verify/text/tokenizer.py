"""Compares a bundle's compiled tokenizer with the `tokenizers` library on seeded texts."""

import random
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import tokenizers

from glowbridge.bundle.file_names import tokenizer_file
from glowbridge.bundle.folder import folder_of, read_file, read_manifest
from glowbridge.bundle.text import TextStatus
from glowbridge.runtime.text import Sources, Token, Tokenizer
from glowbridge.verify.report import Verification
from glowbridge.verify.text.samples import sample_texts

_TEXTS = 1000
_PAIRS = 200


def with_tokenizer_checked(verification: Verification, path: Path) -> Verification:
    """Add the check of the tokenizer, if the bundle at `path` has one."""
    folder, manifest = folder_of(path), read_manifest(path)
    if manifest.text is None or verification.status == "failed":
        return verification
    kept = read_file(folder, manifest, tokenizer_file(manifest.name))
    library = tokenizers.Tokenizer.from_buffer(kept)
    compiled = Tokenizer(Sources.read(folder, manifest), manifest.name)
    if difference := first_difference(compiled, library, _TEXTS):
        return verification.model_copy(update={"status": "failed", "reason": difference})
    note = f"the tokenizer gives the ids of tokenizers {tokenizers.__version__} on {_TEXTS} texts"
    # A model's results don't depend on offsets, so a difference there is only reported.
    if compiled.has_offsets and (difference := first_token_difference(compiled, library, _PAIRS)):
        note += f", but {difference}"
    return verification.with_note(note)


def first_difference(compiled: Tokenizer, library: tokenizers.Tokenizer, count: int) -> str | None:
    """Describe the first of `count` sample texts on which the two tokenizers differ, if any."""
    for text in texts_for(library, count):
        status, found = compiled.try_encode(text.encode())
        # An explicit error is acceptable, unlike a silent difference.
        if status == TextStatus.RUN_TOO_LONG:
            continue
        actual = TextStatus(status).name if status else found
        if actual != (expected := _reference(library, text)):
            return (
                f"on the text {text!a:.300}, the tokenizer gives {actual!s:.300} "
                f"and the tokenizers library {expected!s:.300}"
            )
    return None


def first_token_difference(
    compiled: Tokenizer, library: tokenizers.Tokenizer, count: int
) -> str | None:
    """Like `first_difference`, for type ids and offsets too. Every other text gets a pair."""
    texts = [
        text for text in texts_for(library, count) if not compiled.try_encode(text.encode())[0]
    ]
    for index, text in enumerate(texts):
        given = (text, texts[index - 1]) if index % 2 and compiled.takes_pairs else (text,)
        actual, expected = compiled.tokenize(*given), tokens_of(library.encode(*given))
        for found, wanted in zip_longest(actual, expected):
            if found != wanted:
                return f"on {given!a:.300}, it gives {found} and the tokenizers library {wanted}"
    return None


def tokens_of(encoding: tokenizers.Encoding) -> list[Token]:
    fields = encoding.ids, encoding.type_ids, encoding.special_tokens_mask, encoding.offsets
    return [
        Token(index, type_id, bool(special), *offsets)
        for index, type_id, special, offsets in zip(*fields, strict=True)
    ]


def texts_for(library: tokenizers.Tokenizer, count: int) -> Iterator[str]:
    """Sample texts with the tokenizer's own words and added tokens."""
    ids = sorted(library.get_vocab().values())
    ids = random.Random(0).sample(ids, min(len(ids), 5 * count))
    words = [library.decode([index], skip_special_tokens=False) for index in ids]
    added = sorted(token.content for token in library.get_added_tokens_decoder().values())
    return sample_texts(words, added, count)


def _reference(library: tokenizers.Tokenizer, text: str) -> list[int] | str:
    try:
        return list(library.encode(text).ids)
    except Exception:  # The library raises a bare Exception when it has no unknown token.
        return TextStatus.UNKNOWN_TEXT.name

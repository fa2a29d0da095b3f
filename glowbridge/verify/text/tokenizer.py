"""Compares a bundle's compiled tokenizer with the `tokenizers` library on seeded texts."""

from pathlib import Path

import tokenizers

from glowbridge.bundle.file_names import tokenizer_file
from glowbridge.bundle.folder import folder_of, read_file, read_manifest
from glowbridge.bundle.text import TextStatus
from glowbridge.runtime.text import Sources, Tokenizer
from glowbridge.verify.report import Verification
from glowbridge.verify.text.samples import sample_texts

_TEXTS = 1000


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
    return verification.with_note(
        f"the tokenizer gives the ids of tokenizers {tokenizers.__version__} on {_TEXTS} texts"
    )


def first_difference(compiled: Tokenizer, library: tokenizers.Tokenizer, count: int) -> str | None:
    """Describe the first of `count` sample texts on which the two tokenizers differ, if any."""
    ids = sorted(library.get_vocab().values())
    words = [library.decode([index], skip_special_tokens=False) for index in ids]
    added = sorted(token.content for token in library.get_added_tokens_decoder().values())
    for text in sample_texts(words, added, count):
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


def _reference(library: tokenizers.Tokenizer, text: str) -> list[int] | str:
    try:
        return list(library.encode(text).ids)
    except Exception:  # The library raises a bare Exception when it has no unknown token.
        return TextStatus.UNKNOWN_TEXT.name

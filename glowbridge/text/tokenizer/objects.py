"""Copies a tokenizer of `tokenizers` or `transformers` that is passed as `tokenizer=`."""

import copy
from typing import Any

from tokenizers import Tokenizer
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from glowbridge.core.errors import ModelError, UsageError

_SETTINGS = (
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "padding_side",
    "chat_template",
    "special_tokens_map",
)
_TRIAL_TEXT = "A naïve text, of 12 words  or so."


def copy_tokenizer(given: Any) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns a copy, and the settings that `tokenizer_config.json` would hold."""
    kind = type(given).__name__
    if isinstance(given, Tokenizer | BaseTokenizer):
        return _copied(given, kind), {}
    if not hasattr(given, "backend_tokenizer"):
        raise UsageError(
            "tokenizer= takes a path, a tokenizers.Tokenizer, or a tokenizer of transformers that "
            f"has a backend_tokenizer (a fast one), not a {kind}"
        )
    tokenizer = _copied(given.backend_tokenizer, kind)
    # transformers sets these anew for each call, so they are left over from the last one.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    _check_same_ids(given, tokenizer)
    return tokenizer, {key: getattr(given, key, None) for key in _SETTINGS}


def _copied(given: Any, kind: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(given.to_str())
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise _unusable(kind, f"it can't be saved as a tokenizer.json ({error})") from error


def _check_same_ids(given: Any, tokenizer: Tokenizer) -> None:
    """Raises if the object's Python code changes the ids that its backend gives."""
    text = " ".join([_TRIAL_TEXT, *map(str, given.all_special_tokens[:4])])
    try:
        expected = tokenizer.encode(text).ids
    except Exception:  # A small vocabulary without an unknown token can't encode it.
        return
    kind = type(given).__name__
    try:
        ids = copy.deepcopy(given)(text)["input_ids"]  # A call would change the user's object.
    except Exception as error:
        raise _unusable(kind, f"it fails on a plain text ({error})") from error
    if list(ids) != expected:
        raise _unusable(kind, f"it and its backend_tokenizer give different ids for {text!r}")


def _unusable(kind: str, cause: str) -> ModelError:
    return ModelError(
        f"can't use the {kind}: {cause}; compile without tokenizer=, and give the bundle token ids"
    )

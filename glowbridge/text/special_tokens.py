"""Finds a model's padding, start (BOS) and end (EOS) tokens."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from glowbridge.core.errors import UsageError
from glowbridge.options import TextOptions
from glowbridge.options.text import Side
from glowbridge.text.reference_model import ReferenceModel
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.configuration import read_config
from glowbridge.text.tokenizer.post_processor import Template

# Hugging Face's configuration files, in order of precedence.
_FILES = (
    "generation_config.json",
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_STARTS = ("<s>", "<sos>", "<bos>", "<start>", "[sos]", "[bos]", "[start]")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<end>", "[eos]", "[end]")
_PADS = ("<pad>", "[pad]")


def ids_from_flags(options: TextOptions, vocabulary: Vocabulary) -> list[int | None]:
    """The ids of `--start-token`, `--end-token` and `--pad-token`, with None for a missing flag."""
    ids: dict[str, int] = vocabulary.tokenizer.get_vocab()
    tokens = options.start_token, options.end_token or None, options.pad_token
    for kind, token in zip(("start", "end", "pad"), tokens, strict=True):
        if token is not None and token not in ids:
            raise UsageError(f"--{kind}-token {token!r} is not a token of {vocabulary.name}")
    return [None if token is None else ids[token] for token in tokens]


class SpecialTokens:
    """Takes each token from its flag, else from the configuration, else by its usual spelling."""

    def __init__(self, options: TextOptions, vocabulary: Vocabulary, model: ReferenceModel) -> None:
        self._options, self._vocabulary, self._model = options, vocabulary, model
        self.given_start, self.given_end, self._given_pad = ids_from_flags(options, vocabulary)

    def pads(self) -> dict[int, str]:
        """Maps each id that is named as the padding token to the flag or file that names it."""
        vocabulary = self._vocabulary
        if self._given_pad is not None:
            return {self._given_pad: "--pad-token"}
        named: dict[int, str] = {}
        for ids, source in self._configured("pad_token"):
            named.setdefault(ids[0], source)
        if (padding := vocabulary.tokenizer.padding) and padding["pad_id"] < vocabulary.size:
            named.setdefault(padding["pad_id"], Path(vocabulary.name).name)
        if named:
            return named
        # Keras numbers its words from 1, and keeps 0 for padding.
        unused = [0] if vocabulary.tokenizer.id_to_token(0) is None else []
        return dict.fromkeys(vocabulary.ids_of(*_PADS) or unused, Path(vocabulary.name).name)

    def padding_side(self) -> Side:
        """The side on which to try padding first."""
        if padding := self._vocabulary.tokenizer.padding:
            return "left" if padding["direction"] == "left" else "right"
        is_left = any(config.get("padding_side") == "left" for _, config in self._configs)
        return "left" if is_left else "right"

    def stops(self) -> list[int]:
        """The ids that end a generated text."""
        if self._options.end_token is not None:
            return [] if self.given_end is None else [self.given_end]
        for ids, _ in self._configured("eos_token"):
            return ids
        return self._by_name(_ENDS, "--end-token")

    def first(self, template: Template) -> int:
        """The id that a translator's decoder starts from."""
        if self.given_start is not None:
            return self.given_start
        for ids, _ in self._configured("decoder_start_token"):
            return ids[0]
        if template.prefix:
            return template.prefix[0]
        for ids, _ in self._configured("bos_token"):
            return ids[0]
        for token in self._by_name(_STARTS, "--start-token"):
            return token
        raise UsageError("the decoder needs a token to start from; pass --start-token TOKEN")

    def _by_name(self, tokens: tuple[str, ...], flag: str) -> list[int]:
        """The id of whichever of `tokens` is in the vocabulary. Having two of them is an error."""
        found = self._vocabulary.ids_of(*tokens)
        if len(found) > 1:
            one, other = map(self._vocabulary.tokenizer.id_to_token, found[:2])
            raise UsageError(
                f"{self._vocabulary.name} has both {one!r} and {other!r}; "
                f"say which the model was trained with, with {flag} TOKEN"
            )
        return found

    def _configured(self, key: str) -> Iterator[tuple[list[int], str]]:
        """Yields the ids that each configuration gives for `key`, with the configuration's name."""
        tokenizer, size = self._vocabulary.tokenizer, self._vocabulary.size
        for source, config in self._configs:
            value = config.get(f"{key}_id", config.get(key))
            value = value.get("content") if isinstance(value, dict) else value
            value = tokenizer.token_to_id(value) if isinstance(value, str) else value
            listed = value if isinstance(value, list | tuple) else [value]
            if ids := [index for index in listed if type(index) is int and 0 <= index < size]:
                yield ids, source

    @cached_property
    def _configs(self) -> list[tuple[str, dict[str, Any]]]:
        folders = dict.fromkeys(filter(None, (self._model.folder, self._vocabulary.folder)))
        given = self._options.generation_config
        return [
            *([(given.name, read_config(given))] if given else []),
            ("the module's config", dict(self._model.config)),
            *((name, read_config(folder / name)) for name in _FILES for folder in folders),
            ("the tokenizer", dict(self._vocabulary.config)),
        ]

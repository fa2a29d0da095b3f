"""Reads a `--tokenizer` file. A plain vocabulary becomes a library tokenizer too."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from glowbridge.errors import ModelError

_LARGEST_FILE = 64 << 20
_MOST_TOKENS = 1 << 22
_MARKUP = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_UNKNOWN = ("<unk>", "[unk]", "<oov>", "<unknown>")
_PIECE = re.compile(r"(##|Ġ|▁)\w")
_FORMS = "give a tokenizer.json, a token per line, a JSON list of tokens, or a JSON map of ids"


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    library: Tokenizer
    plain: bool  # a list of tokens, not a tokenizer.json

    @property
    def size(self) -> int:
        return max(self.library.get_vocab().values(), default=-1) + 1

    def find(self, *spellings: str) -> int | None:
        """The id of the first of these that is a token, in lower or upper case."""
        cased = (case for spelling in spellings for case in (spelling, spelling.upper()))
        return next((i for i in map(self.library.token_to_id, cased) if i is not None), None)


def read_vocabulary(path: Path) -> Vocabulary:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MB")
        text = path.read_text("utf-8-sig")
        contents = json.loads(text) if path.suffix.lower() == ".json" else _lines(text)
        plain = not (isinstance(contents, dict) and isinstance(contents.get("model"), dict))
        library = _from_ids(_ids(contents)) if plain else _from_json(text)
        vocabulary = Vocabulary(path, library, plain)
        if not 0 < vocabulary.size <= _MOST_TOKENS:
            raise ValueError(f"it must hold 1 to {_MOST_TOKENS} tokens")
    except OSError as error:
        raise ModelError(f"can't read the tokenizer {path}: {error.strerror}; {_FORMS}") from error
    except UnicodeError as error:
        raise ModelError(f"the tokenizer {path} is not UTF-8 text; save it as that") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"can't use the tokenizer {path}: {error}; {_FORMS}") from error
    return vocabulary


def _from_json(text: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(str(error)[:300]) from error


def _lines(text: str) -> list[str]:
    lines = text.rstrip("\n").split("\n") if text.strip("\n") else []
    for number, line in enumerate(lines, start=1):
        if not line:
            raise ValueError(f"line {number} is empty (a newline token needs JSON)")
        if len(line) > 1 and (" " in line or "\t" in line):  # stray, or before a count
            raise ValueError(f"line {number}, {line!r:.60}, holds white space (which needs JSON)")
    return lines


def _ids(contents: Any) -> dict[str, int]:
    if isinstance(contents, list):
        pairs = [(token, index) for index, token in enumerate(contents)]
    elif not isinstance(contents, dict):
        raise ValueError("it is neither a list nor a map")
    elif all(key.isdecimal() and isinstance(value, str) for key, value in contents.items()):
        pairs = [(token, int(index)) for index, token in contents.items()]
    else:
        pairs = list(contents.items())
    for token, index in pairs:
        if not isinstance(token, str) or type(index) is not int or not 0 <= index < _MOST_TOKENS:
            raise ValueError(f"{token!r:.60} and {index!r:.60} are not a token and its id")
        token.encode()  # JSON can spell half a surrogate pair
    _refuse_repeats("token", (token for token, _ in pairs))
    _refuse_repeats("id", (index for _, index in pairs))
    return dict(pairs)


def _refuse_repeats(kind: str, items: Iterable[object]) -> None:
    for item, count in Counter(items).most_common(1):
        if count > 1:
            raise ValueError(f"the {kind} {item!r:.60} appears {count} times")


def _from_ids(ids: dict[str, int]) -> Tokenizer:
    """Characters, if the tokens can spell a text with its spaces; otherwise words."""
    ordinary = [token for token in ids if not _MARKUP.fullmatch(token)]
    pieces = [token for token in ordinary if _PIECE.match(token)]
    if len(pieces) > len(ordinary) / 20:
        raise ValueError(
            f"tokens such as {pieces[0]!r} are pieces of words, which need their rules"
        )
    unknown = next((token for token in ids if token.lower() in _UNKNOWN), _UNKNOWN[0])
    library = Tokenizer(models.WordLevel(ids, unknown))
    if " " in ids or all(len(token) <= 1 for token in ordinary):
        library.pre_tokenizer = pre_tokenizers.FixedLength(1)
        library.decoder = decoders.Fuse()
        whole = [token for token in ids if len(token) > 1]
    else:
        library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        whole = [token for token in ids if token.isspace()]
    library.add_tokens([AddedToken(token, normalized=False) for token in sorted(whole)])
    return library

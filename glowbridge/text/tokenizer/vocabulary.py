"""Reads the `--tokenizer` file, which is a tokenizer.json or a plain list or map of tokens.

Either becomes a `tokenizers.Tokenizer`. A file that looks like something else, such as a table of
tokens and counts, is refused with the line that shows it.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.core.reads import note_read
from glowbridge.options import Split
from glowbridge.text.tokenizer.plain_vocabulary import (
    AmbiguousError,
    plain_tokenizer,
    without_stray_spaces,
)

_MAX_FILE_BYTES = 64 << 20
_MAX_TOKENS = 1 << 22
# These match the rows of a table: a token beside a number, and a line with delimiters or quotes.
_NUMBERED = re.compile(r".+[,;:|=\s]\s*\d+[,;]*|\d+[,;:|=\s].+")
_DELIMITED = re.compile(r'.+[,;].*|[,;].+|".+"|\'.+\'')
_QUOTED = re.compile(r'".+"')
_FORMS = "give a tokenizer.json, a token per line, a JSON list of tokens, or a JSON map of ids"


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and the file that it came from."""

    path: Path
    tokenizer: Tokenizer
    plain: bool  # a list of tokens, not a tokenizer.json

    @property
    def size(self) -> int:
        """The highest id plus one. Some ids below it may be unused."""
        return max(self.tokenizer.get_vocab().values(), default=-1) + 1

    def ids_of(self, *tokens: str) -> list[int]:
        """The ids of those `tokens` that are in the vocabulary, as given or in upper case."""
        cased = (case for token in tokens for case in (token, token.upper()))
        return [index for index in map(self.tokenizer.token_to_id, cased) if index is not None]


def read_vocabulary(
    path: Path, split: Split | None = None, unknown_token: str | None = None
) -> Vocabulary:
    """Reads a `--tokenizer` file. `split` and `unknown_token` apply only to a plain vocabulary."""
    note_read(path)
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MB")
        text = path.read_text("utf-8-sig")
        is_json = path.suffix.lower() == ".json"
        contents = json.loads(text, object_pairs_hook=_without_repeats) if is_json else _lines(text)
        if path.suffix.lower() == ".csv":
            _refuse_quotes(contents)
        plain = not (isinstance(contents, dict) and isinstance(contents.get("model"), dict))
        if plain:
            tokenizer = plain_tokenizer(_ids(contents), split, unknown_token)
        elif split is None and unknown_token is None:
            tokenizer = _from_json(text)
        else:
            raise UsageError(f"{path} has its own rules; leave out --split and --unknown-token")
        if unknown_token is not None and tokenizer.token_to_id(unknown_token) is None:
            raise UsageError(f"--unknown-token {unknown_token!r} is not a token of {path}")
        vocabulary = Vocabulary(path, tokenizer, plain)
        if not 0 < vocabulary.size <= _MAX_TOKENS:
            raise ValueError(f"it must hold 1 to {_MAX_TOKENS} tokens")
    except OSError as error:
        raise ModelError(f"can't read the tokenizer {path}: {error.strerror}; {_FORMS}") from error
    except UnicodeError as error:
        raise ModelError(f"the tokenizer {path} is not UTF-8 text; save it as that") from error
    except AmbiguousError as error:
        raise ModelError(f"can't use the tokenizer {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"can't use the tokenizer {path}: {error}; {_FORMS}") from error
    return vocabulary


def _from_json(text: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise ValueError(str(error)[:300]) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key, of which `json` would keep the last."""
    found = dict(pairs)
    if len(found) < len(pairs):
        _refuse_repeats("key", (key for key, _ in pairs))
    return found


def _lines(text: str) -> list[str]:
    """Reads a file of one token per line."""
    lines = text.rstrip("\n").split("\n") if text.strip("\n") else []
    # One such line may be a token, such as "1,000". If most lines match, the file is a table.
    for pattern, what in (
        (_NUMBERED, "a token and a number, such as its id or count"),
        (_DELIMITED, "a spreadsheet's quotes or delimiters"),
    ):
        rows = [number for number, line in enumerate(lines, start=1) if pattern.fullmatch(line)]
        if len(rows) > len(lines) / 2:
            raise ValueError(f"line {rows[0]}, {lines[rows[0] - 1]!r:.60}, holds {what}")
    for number, line in enumerate(lines, start=1):
        if not line:
            raise ValueError(f"line {number} is empty (a newline token needs JSON)")
        if len(line) > 1 and (any(map(str.isspace, line)) or line != without_stray_spaces(line)):
            raise ValueError(f"line {number}, {line!r:.60}, holds white space (which needs JSON)")
    return lines


def _refuse_quotes(lines: list[str]) -> None:
    """Refuses any quoted line, since a spreadsheet quotes only the tokens that need it."""
    for number, line in enumerate(lines, start=1):
        if _QUOTED.fullmatch(line):
            raise ValueError(f"line {number}, {line!r:.60}, holds a spreadsheet's quotes")


def _ids(contents: Any) -> dict[str, int]:
    """Maps tokens to ids, given a list of tokens or a map in either direction."""
    if isinstance(contents, list):
        pairs = [(token, index) for index, token in enumerate(contents)]
    elif not isinstance(contents, dict):
        raise ValueError("it is neither a list nor a map")
    elif all(key.isdecimal() and isinstance(value, str) for key, value in contents.items()):
        pairs = [(token, int(index)) for index, token in contents.items()]
    else:
        pairs = list(contents.items())
    for token, index in pairs:
        if not isinstance(token, str) or type(index) is not int or not 0 <= index < _MAX_TOKENS:
            raise ValueError(f"{token!r:.60} and {index!r:.60} are not a token and its id")
        token.encode()  # This raises for a lone surrogate, which JSON allows.
    _refuse_repeats("token", (token for token, _ in pairs))
    _refuse_repeats("id", (index for _, index in pairs))
    return dict(pairs)


def _refuse_repeats(kind: str, items: Iterable[object]) -> None:
    for item, count in Counter(items).most_common(1):
        if count > 1:
            raise ValueError(f"the {kind} {item!r:.60} appears {count} times")

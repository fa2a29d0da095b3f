"""Reads `--tokenizer`: a tokenizer.json, BERT's vocab.txt, or a plain list or map of tokens.

Each becomes a `tokenizers.Tokenizer`. A file that looks like something else, such as a table of
tokens and counts, is refused with the line that shows it.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.core.reads import note_read
from glowbridge.options import Split
from glowbridge.text.tokenizer.bert_vocabulary import bert_tokenizer, is_bert_vocabulary
from glowbridge.text.tokenizer.configuration import read_config
from glowbridge.text.tokenizer.objects import copy_tokenizer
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
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_QUOTED = re.compile(r'".+"')
_FORMS = "give a tokenizer.json, a token per line, a JSON list of tokens, or a JSON map of ids"
_NO_FLAGS = "leave out --split and --unknown-token"
_SAVED_NAMES = ("tokenizer.json", "vocab.txt")  # `save_pretrained` writes these.
_AS_JSON = "Load it in Python, and save its list of tokens or its map of ids with json.dump"
_OTHER_FORMATS = (
    (
        rb"\x80[\x02-\x05]|[\]}]q[\0\1]|\([dl]p[01]\r?\n|ccopy_reg\r?\n",
        f"a Python pickle, which could run code. {_AS_JSON}",
    ),
    (rb"PK\x03\x04", f"a zip archive, such as torch.save writes. {_AS_JSON}"),
    (rb"\x93NUMPY", f"a NumPy array. {_AS_JSON}"),
    (
        rb"\n.\n.{2,40}\x15",
        "a SentencePiece model. Give its tokenizer.json instead, which `save_pretrained` writes "
        "for a tokenizer of transformers",
    ),
    (rb"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull`"),
)


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and where it came from."""

    name: str  # what messages call it: its path, or an object's class
    tokenizer: Tokenizer
    plain: bool  # a list of tokens, not a tokenizer.json
    folder: Path | None = None  # the folder of its file
    config: Mapping[str, Any] = field(default_factory=dict)  # an object's special tokens
    model_rows: int | None = None  # the `vocab_size` of the model that it was saved with

    @property
    def size(self) -> int:
        """The highest id plus one. Some ids below it may be unused."""
        return max(self.tokenizer.get_vocab().values(), default=-1) + 1

    def ids_of(self, *tokens: str) -> list[int]:
        """The ids of those `tokens` that are in the vocabulary, as given or in upper case."""
        cased = (case for token in tokens for case in (token, token.upper()))
        return [index for index in map(self.tokenizer.token_to_id, cased) if index is not None]


def read_vocabulary(
    given: object, split: Split | None = None, unknown_token: str | None = None
) -> Vocabulary:
    """Reads a file, a folder or an object. `split` and `unknown_token` are for a plain list."""
    if isinstance(given, Path):
        is_folder = os.path.isdir(given)  # noqa: PTH112 (it never raises)
        return _read_file(_file_in(given) if is_folder else given, split, unknown_token)
    tokenizer, config = copy_tokenizer(given)
    saved_in = getattr(given, "name_or_path", "")
    rows = read_config(Path(saved_in, "config.json")).get("vocab_size") if saved_in else None
    vocabulary = Vocabulary(type(given).__name__, tokenizer, False, config=config, model_rows=rows)
    if split is not None or unknown_token is not None:
        raise UsageError(f"a {vocabulary.name} has its own rules; {_NO_FLAGS}")
    if not 0 < vocabulary.size <= _MAX_TOKENS:
        raise ModelError(f"the {vocabulary.name} must hold 1 to {_MAX_TOKENS} tokens")
    return vocabulary


def _file_in(folder: Path) -> Path:
    for name in _SAVED_NAMES:
        if os.path.lexists(folder / name):
            return folder / name
    raise ModelError(f"the folder {folder} has no {' or '.join(_SAVED_NAMES)}; {_FORMS}")


def _read_file(path: Path, split: Split | None, unknown_token: str | None) -> Vocabulary:
    note_read(path)
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MB")
        _refuse_other_formats(path)
        tokenizer, plain = _parse(path, split, unknown_token)
        if unknown_token is not None and tokenizer.token_to_id(unknown_token) is None:
            raise UsageError(f"--unknown-token {unknown_token!r} is not a token of {path}")
        is_saved = not plain and path.name in _SAVED_NAMES
        rows = read_config(path.with_name("config.json")).get("vocab_size") if is_saved else None
        vocabulary = Vocabulary(str(path), tokenizer, plain, path.parent, model_rows=rows)
        if not 0 < vocabulary.size <= _MAX_TOKENS:
            raise ValueError(f"it must hold 1 to {_MAX_TOKENS} tokens")
    except OSError as error:
        raise ModelError(f"can't read the tokenizer {path}: {error.strerror}; {_FORMS}") from error
    except UnicodeDecodeError as error:
        raise ModelError(
            f"the tokenizer {path} is not UTF-8 text. If it is text in another encoding, save it "
            f"as UTF-8; otherwise {_FORMS}"
        ) from error
    except AmbiguousError as error:
        raise ModelError(f"can't use the tokenizer {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"can't use the tokenizer {path}: {error}; {_FORMS}") from error
    return vocabulary


def _refuse_other_formats(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(64)
    for signature, explanation in _OTHER_FORMATS:
        if re.match(signature, head, re.DOTALL):
            raise ModelError(f"the tokenizer {path} is {explanation}")


def _parse(path: Path, split: Split | None, unknown_token: str | None) -> tuple[Tokenizer, bool]:
    """Returns the file's tokenizer, and whether the file is a plain vocabulary."""
    text, has_flags = path.read_text("utf-8-sig"), split is not None or unknown_token is not None
    if not has_flags and is_bert_vocabulary(path):
        return bert_tokenizer(text, path.parent), False
    is_json = path.suffix.lower() == ".json"
    contents = json.loads(text, object_pairs_hook=_without_repeats) if is_json else _lines(text)
    if path.suffix.lower() == ".csv":
        _refuse_quotes(contents)
    if not (isinstance(contents, dict) and isinstance(contents.get("model"), dict)):
        return plain_tokenizer(_ids(contents), split, unknown_token), True
    if has_flags:
        raise UsageError(f"{path} has its own rules; {_NO_FLAGS}")
    return _from_json(text), False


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
        if _SURROGATE.search(token):
            raise ValueError(f"the token {token!a:.60} holds half of a surrogate pair")
    _refuse_repeats("token", (token for token, _ in pairs))
    _refuse_repeats("id", (index for _, index in pairs))
    return dict(pairs)


def _refuse_repeats(kind: str, items: Iterable[object]) -> None:
    for item, count in Counter(items).most_common(1):
        if count > 1:
            raise ValueError(f"the {kind} {item!r:.60} appears {count} times")

"""Builds a `tokenizers.Tokenizer` from a plain vocabulary, which lists tokens and has no rules.

It infers whether the tokens are characters or words, and asks for `--split` if that is unclear.
"""

import re
import string
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from glowbridge.options import Split

_BRACKETED = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# Special tokens that are often written without brackets.
_BARE = re.compile(r"_*(PAD|UNK|OOV|SOS|BOS|EOS|GO|START|END|MASK|CLS|SEP|BLANK)_*", re.IGNORECASE)
_UNKNOWN = ("<unk>", "[unk]", "<oov>", "<unknown>")
_PIECE = re.compile(r"(##|Ġ|▁|￭)\w|.+(@@|</w>|￭)\Z")
_SPACE_NAME = re.compile(r"[<\[_]*(space|spc)[>\]_]*", re.IGNORECASE)
_SPACE_MARKS = ("▁", "␣", "</w>", "<sp>", "|", "_")
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters.
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_STRAY_SPACE = re.compile(r"\A[\s\u200b\u2060\ufeff]+|[\s\u200b\u2060\ufeff]+\Z")


class AmbiguousError(Exception):
    """The vocabulary can be read in two ways. The message names the flag that settles it."""


def without_stray_spaces(token: str) -> str:
    """Strips white space from both ends, including zero-width spaces, which editors don't show."""
    return _STRAY_SPACE.sub("", token)


def plain_tokenizer(ids: dict[str, int], split: Split | None, unknown: str | None) -> Tokenizer:
    """Returns a WordLevel tokenizer that splits a text into characters or at white space."""
    ordinary = [token for token in ids if not _BRACKETED.fullmatch(token)]
    pieces = [token for token in ordinary if _PIECE.match(token)]
    if len(pieces) > len(ordinary) / 20 and split != "words":
        raise AmbiguousError(
            f"tokens such as {pieces[0]!r:.60} are pieces of words, which need their rules; give "
            "the tokenizer.json, or BERT's vocab.txt with its tokenizer_config.json beside it. Or "
            "pass --split words, if your texts will have spaces between these pieces already"
        )
    if split is None:
        _refuse_stray_spaces(ids)
        split = _infer_split(ordinary)
        (_refuse_unspaced_words if split == "words" else _refuse_space_marks)(ids)
    if split == "characters" and " " not in ids:
        space = next(filter(_SPACE_NAME.fullmatch, ids), None)
        ids = {" " if token == space else token: index for token, index in ids.items()}
    tokenizer = Tokenizer(
        models.WordLevel(ids, _unknown_token(ids) if unknown is None else unknown)
    )
    if split == "characters":
        tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
        tokenizer.decoder = decoders.Fuse()
        # "PADDLE" is six letters, even where the padding token is called PAD.
        whole = [token for token in ids if len(token) > 1 and not _is_bare_special(token)]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        whole = [token for token in ids if token.isspace() and token != " "]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted(whole)])
    return tokenizer


def _is_bare_special(token: str) -> bool:
    """Whether this is a special token without brackets, like PAD or _pad_, but not "pad"."""
    return bool(_BARE.fullmatch(token)) and (token.isupper() or not token.isalpha())


def _infer_split(tokens: Collection[str]) -> Split:
    longer = [token for token in tokens if len(token) > 1 and not token.isspace()]
    if " " in tokens:
        words = [t for t in longer if any(map(str.isalnum, t)) and not _is_bare_special(t)]
        if not words:
            return "characters"
        evidence = f"it has a space, but also longer tokens such as {words[0]!r:.60}"
    elif not longer:
        return "characters"
    else:
        letters = [token for token in tokens if len(token) == 1 and token.isalnum()]
        if sum(not _BARE.fullmatch(token) for token in longer) > len(letters):
            return "words"
        evidence = f"it has single characters, but also longer tokens such as {longer[0]!r:.60}"
    raise AmbiguousError(
        f"it could hold characters or words, since {evidence}; "
        "pass --split characters or --split words"
    )


def _refuse_stray_spaces(tokens: Collection[str]) -> None:
    for token in tokens:
        bare = without_stray_spaces(token)
        if bare and bare not in tokens:
            raise AmbiguousError(
                f"the token {token!a:.60} has white space at an end, so {bare!r:.60} would be "
                "unknown; remove the space or, if it belongs there, pass --split words or "
                "--split characters"
            )


def _refuse_space_marks(tokens: Collection[str]) -> None:
    """Refuses characters that have no space, but a mark that is often written in its place."""
    if " " in tokens or any(map(_SPACE_NAME.fullmatch, tokens)):
        return
    # Among most of ASCII's punctuation, "|" and "_" stand for themselves.
    plain = string.punctuation if sum(c in tokens for c in string.punctuation) > 16 else ""
    for mark in _SPACE_MARKS:
        if mark in tokens and mark not in plain:
            raise AmbiguousError(
                f"it has no space, and {mark!r} could stand for one; if it does, write that token "
                "as <space>, and otherwise pass --split characters"
            )


def _refuse_unspaced_words(tokens: Collection[str]) -> None:
    unspaced = [*filter(_UNSPACED_SCRIPT.search, tokens)]
    if len(unspaced) > len(tokens) / 20:
        raise AmbiguousError(
            f"words such as {unspaced[0]!r:.60} are written without spaces, and it has no rules to "
            "find them in a text; pass --split words if your texts will have spaces between the "
            "words, or --split characters to take the longest token at each place"
        )


def _unknown_token(tokens: Collection[str]) -> str:
    found = [token for token in tokens if token.lower() in _UNKNOWN]
    if len(found) > 1:
        raise AmbiguousError(
            f"both {found[0]!r} and {found[1]!r} could stand for unknown text; "
            "name one with --unknown-token TOKEN"
        )
    return found[0] if found else _UNKNOWN[0]

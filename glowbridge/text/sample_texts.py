"""Generates seeded random texts that a tokenizer turns into a chosen number of tokens.

Verification runs these through a bundle, and so does the pairing of an encoder with a decoder.
"""

import random
import sys
from collections.abc import Collection

from tokenizers import Tokenizer

from glowbridge.bundle.manifest import Manifest

_WORDS = 400
_ATTEMPTS = 40
_SHORT = 4


def exact_length(manifest: Manifest) -> int | None:
    """The only text length that a bundle accepts, if it neither pads nor runs at shorter ones."""
    text = manifest.text
    is_exact = text and text.shortest is None and not text.padding and not manifest.steps
    return text.length if text and is_exact else None


def length_range(manifest: Manifest) -> range:
    """The numbers of tokens that a bundle reads without truncating."""
    assert manifest.text is not None
    fewest = exact_length(manifest) or manifest.text.shortest or 1
    return range(fewest, (manifest.text.length or sys.maxsize - 1) + 1)


def ordinary_ids(tokenizer: Tokenizer, avoided: Collection[int], at_least: int) -> list[int]:
    """The sorted ids that are neither special nor `avoided`, or all ids if that leaves too few.

    Sample texts are made of these, because a model may treat a special token as no other.
    """
    special = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    ids: list[int] = sorted(tokenizer.get_vocab().values())
    ordinary = [index for index in ids if index not in special and index not in avoided]
    return ordinary if len(ordinary) >= at_least else ids


class TextSampler:
    """Draws texts without the ids in `avoided`. The tokenizer must neither pad nor truncate."""

    def __init__(self, tokenizer: Tokenizer, avoided: Collection[int] = ()) -> None:
        self._tokenizer, self._random = tokenizer, random.Random(0)
        ids = ordinary_ids(tokenizer, avoided, at_least=1)
        ids = self._random.sample(ids, min(len(ids), _WORDS))
        words = {i: tokenizer.decode([i], skip_special_tokens=False).strip(" ") or " " for i in ids}
        # Words that stay one token when they are joined make a text's length predictable.
        pools = {
            separator: [
                word
                for index, word in words.items()
                if word.isprintable() and self._ids(word + separator + word, False)[1:] == [index]
            ]
            for separator in (" ", "")
        }
        self._separator = max(pools, key=lambda separator: len(pools[separator]))
        self._words = pools[self._separator] or list(words.values())

    def sample(self, length: int) -> tuple[str, list[int]]:
        """Returns a text and its ids, which number `length` or as near to that as was found."""
        best: tuple[str, list[int]] = "", self._ids("")
        count = max(length - len(best[1]), 1)
        for _ in range(_ATTEMPTS):
            text = self._separator.join(self._random.choices(self._words, k=count))
            ids = self._ids(text)
            if ids and (not best[1] or abs(len(ids) - length) < abs(len(best[1]) - length)):
                best = text, ids
            if best[1] and len(best[1]) == length:
                break
            count = max(count + length - len(ids), 1) if ids else count
        return best

    def sample_for(self, manifest: Manifest) -> tuple[str, list[int]]:
        """Returns a text that the bundle takes whole.

        It is a short one if the bundle allows that.
        """
        most = manifest.text and manifest.text.length
        return self.sample(exact_length(manifest) or (most // 2 if most else _SHORT))

    def _ids(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)
        except Exception:  # `tokenizers` raises a bare Exception if it has no unknown token.
            return []

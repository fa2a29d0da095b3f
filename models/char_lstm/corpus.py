"""The text that the model learns from: the prose of Python's built-in help topics."""

import re
import zlib
from pydoc_data.topics import topics

_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_SENTENCES = re.compile(r"[A-Z][ -~]{39,}[.:]")


def training_text() -> str:
    """About nine tenths of the paragraphs, one on each line."""
    return "".join(f"{paragraph}\n" for paragraph in _paragraphs() if not _is_held_out(paragraph))


def held_out_text() -> str:
    """The paragraphs that training never sees, one on each line."""
    return "".join(f"{paragraph}\n" for paragraph in _paragraphs() if _is_held_out(paragraph))


def _paragraphs() -> list[str]:
    # A set, since topics repeat one another's sections.
    paragraphs = {
        " ".join(block.translate(_ASCII_PUNCTUATION).split())
        for topic in topics.values()
        for block in topic.split("\n\n")
    }
    return sorted(filter(_SENTENCES.fullmatch, paragraphs), key=_checksum_order)


def _checksum_order(paragraph: str) -> tuple[int, str]:
    return zlib.crc32(paragraph.encode()), paragraph


def _is_held_out(paragraph: str) -> bool:
    # The opening words decide, so a paragraph keeps its side when another Python edits its end.
    return zlib.crc32(paragraph[:32].encode()) % 10 == 0

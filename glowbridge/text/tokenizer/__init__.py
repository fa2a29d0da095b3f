"""Reads a tokenizer or a vocabulary, and turns it into C++ stages with constant tables."""

from glowbridge.text.tokenizer.reading import Vocabulary, read_vocabulary
from glowbridge.text.tokenizer.translation import Translation, translate

__all__ = ["Translation", "Vocabulary", "read_vocabulary", "translate"]

"""Reads a tokenizer or a vocabulary, and turns it into C++ stages with constant tables."""

from glowbridge.text.tokenizer.pipeline import Pipeline, lower_tokenizer
from glowbridge.text.tokenizer.vocabulary import Vocabulary, read_vocabulary

__all__ = ["Pipeline", "Vocabulary", "lower_tokenizer", "read_vocabulary"]

"""Gives a bundle its tokenizer, and a loader that takes and gives text."""

from glowbridge.text.builder import TextBuilder
from glowbridge.text.reference_model import ReferenceModel

__all__ = ["ReferenceModel", "TextBuilder"]

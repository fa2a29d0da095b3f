"""Gives a bundle its tokenizer, and a loader that takes and gives text."""

from glowbridge.text.building import TextBuilder
from glowbridge.text.original import Original

__all__ = ["Original", "TextBuilder"]

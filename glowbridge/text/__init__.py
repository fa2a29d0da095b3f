"""Gives a bundle its tokenizer, and a loader that takes and gives text."""

from glowbridge.text.building import TextBuilder

__all__ = ["TextBuilder"]

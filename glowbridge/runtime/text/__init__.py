"""Calls a text bundle's C functions. Tokenizing and decoding happen only there."""

from glowbridge.runtime.text.decoding import Decoding, parse_decoding
from glowbridge.runtime.text.runner import TextRunner
from glowbridge.runtime.text.sources import Sources
from glowbridge.runtime.text.tokenizer import Tokenizer

__all__ = ["Decoding", "Sources", "TextRunner", "Tokenizer", "parse_decoding"]

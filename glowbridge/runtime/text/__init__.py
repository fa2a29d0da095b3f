"""Calls a text bundle's C functions from Python: `encode`, `run_text` and `generate`.

Tokenizing and decoding happen only in the bundle's own C++, so Python gets the same results as a C
program.
"""

from glowbridge.runtime.text.decoding import SETTING_NAMES, DecodingOptions
from glowbridge.runtime.text.generator import NextToken
from glowbridge.runtime.text.runner import TextRunner
from glowbridge.runtime.text.sources import Sources
from glowbridge.runtime.text.tokenizer import Token, Tokenizer

__all__ = [
    "SETTING_NAMES",
    "DecodingOptions",
    "NextToken",
    "Sources",
    "TextRunner",
    "Token",
    "Tokenizer",
]

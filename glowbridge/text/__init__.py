"""Adds a tokenizer and a text interface to a bundle, for `--tokenizer`.

It runs after the back end. `plan.py` works out how the model takes text, `tokenizer/` turns the
tokenizer into C++ tables, and `codegen.py` writes the sources.
"""

from glowbridge.text.builder import TextBuilder
from glowbridge.text.reference_model import ReferenceModel

__all__ = ["ReferenceModel", "TextBuilder"]

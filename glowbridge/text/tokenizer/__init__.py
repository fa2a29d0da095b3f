"""Compiles a Hugging Face tokenizer, or a plain vocabulary, to C++ stages with constant tables.

There is one module for each kind of component in `tokenizers`. The stages themselves are templates
in cpp/include/glowbridge/text/.
"""

from glowbridge.text.tokenizer.pipeline import Pipeline, lower_tokenizer
from glowbridge.text.tokenizer.vocabulary import Vocabulary, read_vocabulary

__all__ = ["Pipeline", "Vocabulary", "lower_tokenizer", "read_vocabulary"]

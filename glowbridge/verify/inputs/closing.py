"""Ends a classifier's random tokens as its tokenizer ends a text.

Some classifiers read their result at that token, and reject an input without it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tokenizers import Tokenizer

from glowbridge.bundle.file_names import tokenizer_file
from glowbridge.bundle.folder import read_file
from glowbridge.runtime import Bundle
from glowbridge.text.tokenizer.post_processor import template_of
from glowbridge.verify.inputs.sampler import Sample


def with_closing_token(samples: Iterable[Sample], bundle: Bundle) -> Iterator[Sample]:
    manifest, text = bundle.manifest, bundle.manifest.text
    if text is None or text.task is None or text.task.method != "classify":
        yield from samples
        return
    kept = read_file(bundle.path, manifest, tokenizer_file(manifest.name))
    suffix = template_of(Tokenizer.from_buffer(kept)).suffix
    for sample in samples:
        tokens = sample.arrays[text.tokens].copy()
        if suffix and not sample.is_all_zeros:
            tokens[..., -1] = suffix[-1]
        yield replace(sample, arrays={**sample.arrays, text.tokens: tokens})

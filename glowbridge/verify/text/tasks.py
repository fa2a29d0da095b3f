"""Checks pairs of texts, and the methods `embed`, `classify` and `tag`, against the original."""

import warnings
from collections.abc import Iterator

import numpy as np
from tokenizers import Encoding

from glowbridge.core.arrays import Array
from glowbridge.text.sample_texts import TextSampler, length_range
from glowbridge.verify.comparison.comparator import Mismatch
from glowbridge.verify.text.tensor_calls import TensorCalls

_SHORT = 12
# Its letters take several bytes, so offsets in bytes would not index the text.
_ACCENTED = "\u00e9\u4e2d "


def sample_pairs(calls: TensorCalls) -> Iterator[tuple[str, str, Encoding]]:
    """Yield pairs that the bundle takes, with the library's tokens. One is cut, if any can be."""
    library, allowed = (
        calls.library(calls.bundle.manifest.name),
        length_range(calls.bundle.manifest),
    )
    sampler, room = TextSampler(library), min(allowed[-1], max(allowed[0], _SHORT))
    sizes = [(room // 3 + 1, room - room // 3 - 1)]
    if calls.text.truncation:
        sizes.append((allowed[-1] // 2 + 3, allowed[-1]))
    for first, second in [(sampler.sample(a)[0], sampler.sample(b)[0]) for a, b in sizes]:
        encoding = calls.encode(first, second)
        if len(encoding) in allowed:
            yield first, second, encoding


def check_method(calls: TensorCalls, text: str, pair: str | None) -> None:
    """Raise `Mismatch` unless the task's method follows from the outputs of `run_text`."""
    bundle, task = calls.bundle, calls.text.task
    if task is None or (pair is not None and task.method != "classify"):
        return
    if task.method == "tag":
        accented = _ACCENTED + text
        text = accented if _can_read(calls, accented) else text
    output = bundle._run_text(text, pair)[0][task.output]
    actual: object
    with warnings.catch_warnings(action="ignore"):  # The text may be truncated.
        if task.method == "embed":
            actual, wanted = bundle.embed(text).tolist(), list[object](output.ravel().tolist())
        elif task.method == "classify":
            actual = list(bundle.classify(text, pair).items())
            wanted = list(zip(bundle.labels, output.ravel().tolist(), strict=True))
        else:
            actual, wanted = bundle.tag(text), _tags(calls, calls.encode(text), output)
    if repr(actual) != repr(wanted):  # As text, a NaN equals itself.
        raise Mismatch(f"{task.method} gives {actual!a:.200}, and the outputs say {wanted!a:.200}")


def _can_read(calls: TensorCalls, text: str) -> bool:
    try:
        return len(calls.encode(text)) in length_range(calls.bundle.manifest)
    except Exception:  # The library raises a bare Exception when it has no unknown token.
        return False


def _tags(calls: TensorCalls, encoding: Encoding, logits: Array) -> list[object]:
    best = np.argmax(logits[0, calls.blocks(encoding.ids)[0].text], axis=-1)
    tokens = zip(best, encoding.offsets, encoding.special_tokens_mask, strict=True)
    return [(calls.bundle.labels[label], *span) for label, span, special in tokens if not special]

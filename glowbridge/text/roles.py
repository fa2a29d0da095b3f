"""Works out what a model's inputs and outputs have to do with text."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from glowbridge.bundle.compiled import aligned
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.errors import BlockedError, Blocker
from glowbridge.network import Network
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tracing import embedding_rows, is_softmax
from glowbridge.wording import name_words

# Inputs that go with the tokens, by the words in their names. The first that fits decides.
_COMPANIONS = {
    "padding": re.compile(r"\bkey padding mask\b"),  # PyTorch's, which is true where others are not
    "mask": re.compile(r"masks?\b"),
    "segment": re.compile(r"\b(type|segment)s?\b"),
    "position": re.compile(r"\bpositions?\b|\bpos ?ids\b|^pos$"),
    "length": re.compile(r"\b(seq)?(length|len)s?\b"),
}
FILLINGS = {
    "padding": "true at padding",
    "mask": "1 at the text's tokens and 0 at padding",
    "segment": "zeros",
    "position": "each token's position",
    "length": "the number of tokens",
}
_EMBEDDING_PADDING = 128


@dataclass(frozen=True)
class Roles:
    tokens: Tensor
    one_hot: bool  # a row for each token, and not its id
    length: int  # the tokens in one call
    companions: tuple[tuple[Tensor, str], ...]
    streams: bool  # whether a text of any length goes through call by call
    scores: Tensor | None  # of the next token, in a model that generates
    probabilities: bool  # and not logits


def find_roles(
    manifest: Manifest, network: Network, vocabulary: Vocabulary, given: Collection[str] = ()
) -> Roles:
    """`given` names the inputs that an encoder fills."""
    filled = {*given, *(state.input for state in manifest.states)}
    inputs = [tensor for tensor in manifest.inputs if tensor.name not in filled]
    tokens, one_hot = _token_input(inputs, network, vocabulary.size)
    shape = tokens.shape[:-1] if one_hot else tokens.shape
    length, time = math.prod(shape), network.stream_axes.get(tokens.name)
    if length != (max(shape, default=1) if time is None else tokens.shape[time]):
        raise _one_at_a_time(tokens, shape, "it holds a batch, and a text bundle takes one text")
    companions = tuple(_companion(tensor, tokens, length) for tensor in inputs if tensor != tokens)
    rows = embedding_rows(network, tokens.name) or vocabulary.size
    _check_fit(vocabulary, rows, None if one_hot else tokens)
    scores = _scores(manifest, {vocabulary.size, rows}) if manifest.states else None
    streams = scores is not None or (length == 1 and bool(manifest.states))
    if streams and not manifest.streamable and any(state.lifted for state in manifest.states):
        raise _blocked(
            "the model",
            "it mixes positions outside its recurrent layers, so it can't go token by token",
            "Export it with all of its state as inputs and outputs, or pass --no-state",
        )
    if scores and length > 1 and not (manifest.streamable and _long_axes(scores)[:-1] == [length]):
        raise _one_at_a_time(
            tokens, shape, f"the model can't score each of its {length} tokens in turn"
        )
    probabilities = scores is not None and is_softmax(network, scores.name)
    return Roles(tokens, one_hot, length, companions, streams, scores, probabilities)


def _blocked(subject: str, cause: str, remedy: str) -> BlockedError:
    return BlockedError([Blocker(subject, cause, remedy)])


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _one_at_a_time(tokens: Tensor, positions: tuple[int, ...], cause: str) -> BlockedError:
    single = "x".join(map(str, [1] * len(positions) + [*tokens.shape[len(positions) :]]))
    remedy = (
        f"Pass --shape {tokens.name}={single} (for an encoder, a batch of 1 and its length); "
        "if the file fixes the shape, export the model again with that one"
    )
    return _blocked(f"input {tokens.name!r} of shape {tokens.shape}", cause, remedy)


def _kind(tensor: Tensor) -> str | None:
    words = " ".join(name_words(tensor.name))
    return next((kind for kind, pattern in _COMPANIONS.items() if pattern.search(words)), None)


def _token_input(inputs: list[Tensor], network: Network, size: int) -> tuple[Tensor, bool]:
    """The input, and whether it is one-hot."""
    inputs = [tensor for tensor in inputs if tensor.dtype != "float16"]
    ids = [t for t in inputs if "int" in t.dtype or embedding_rows(network, t.name)]
    if ids:
        return min(ids, key=lambda tensor: _kind(tensor) is not None), False
    if rows := [tensor for tensor in inputs if tensor.shape[-1:] == (size,)]:
        return rows[0], True
    raise _blocked(
        "the model",
        f"no input takes token ids, or one-hot rows for a vocabulary of {size}",
        "Export it with its embedding, or give --tokenizer the file that it was trained with",
    )


def _companion(tensor: Tensor, tokens: Tensor, length: int) -> tuple[Tensor, str]:
    kind = _kind(tensor)
    size = 1 if kind == "length" else length
    if kind is None or math.prod(tensor.shape) != size or tensor.dtype == "float16":
        raise _blocked(
            f"input {tensor.name!r}",
            f"it is no mask, type, position or length of the tokens in {tokens.name!r}",
            f"Fix it with --const {tensor.name}=VALUE, carry it with --state "
            f"{tensor.name}=OUTPUT, or fill it with --encoder DIR",
        )
    # Keras's padding masks mark the tokens, and PyTorch adds its float ones to the scores.
    unclear = kind == "mask" and "pad" in tensor.name.lower()
    if unclear or (kind == "padding" and tensor.dtype != "bool"):
        raise _blocked(
            f"input {tensor.name!r}",
            "its name and type don't say whether it marks the tokens or the padding",
            "Call it attention_mask if it is 1 at tokens, or make it a bool key_padding_mask",
        )
    return tensor, kind


def _check_fit(vocabulary: Vocabulary, rows: int, ids: Tensor | None) -> None:
    """A tokenizer.json may leave the embedding padded."""
    size = vocabulary.size
    most = size if vocabulary.plain else aligned(size + size // 100, _EMBEDDING_PADDING)
    if not size <= rows <= most:
        cause = f"its embedding has {rows} rows"
    elif ids and "int" in ids.dtype and size - 1 > np.iinfo(ids.dtype).max:
        cause = f"its input is {ids.dtype}"
    else:
        return
    raise _blocked(
        f"the vocabulary of {size} tokens in {vocabulary.path}",
        f"it doesn't fit the model: {cause}",
        "Give --tokenizer the file that the model was trained with, special tokens included",
    )


def _scores(manifest: Manifest, widths: set[int]) -> Tensor | None:
    carried = {state.output for state in manifest.states}
    fitting = [
        tensor
        for tensor in manifest.outputs
        if tensor.name not in carried
        and tensor.dtype == "float32"
        and widths.intersection(_long_axes(tensor)[-1:])
    ]
    named = [tensor for tensor in fitting if "logit" in tensor.name.lower()] or fitting
    if len(named) > 1:
        names = " and ".join(repr(tensor.name) for tensor in named)
        cause = "each could be the scores of the next token"
        raise _blocked(f"outputs {names}", cause, "Export the model with one named logits")
    return named[0] if named else None

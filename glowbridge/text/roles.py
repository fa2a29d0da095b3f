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

# Inputs that go with the tokens, by what their names hold.
_COMPANIONS = {
    "mask": re.compile("mask", re.IGNORECASE),
    "segment": re.compile("type|segment", re.IGNORECASE),
    "position": re.compile("position|pos_?ids|^pos$", re.IGNORECASE),
    "length": re.compile("length|(^|_)lens?$", re.IGNORECASE),
}
_KEEPS_VALUES = ("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Gather", "Slice")
_LARGEST_TABLE = 2**31 - 1
_EMBEDDING_PADDING = 128


@dataclass(frozen=True)
class Roles:
    tokens: Tensor
    companions: tuple[tuple[Tensor, str], ...]
    streams: bool  # whether a text of any length goes through call by call
    scores: Tensor | None  # of the next token, in a model that generates
    probabilities: bool  # and not logits

    @property
    def length(self) -> int:
        return math.prod(self.tokens.shape)


def find_roles(
    manifest: Manifest, network: Network, vocabulary: Vocabulary, given: Collection[str] = ()
) -> Roles:
    """`given` names the inputs that an encoder fills."""
    filled = {*given, *(state.input for state in manifest.states)}
    tokens, companions = _inputs([t for t in manifest.inputs if t.name not in filled])
    if len(_long_axes(tokens)) > 1 or _is_batch(tokens, network):
        raise _one_at_a_time(tokens, "it holds a batch, and a text bundle takes one text")
    rows = _check_fit(manifest, tokens, vocabulary)
    scores = _scores(manifest, {vocabulary.size, rows}) if manifest.states else None
    length = math.prod(tokens.shape)
    streams = scores is not None or (length == 1 and bool(manifest.states))
    if streams and not manifest.streamable and any(state.lifted for state in manifest.states):
        raise _blocked(
            "the model",
            "it mixes positions outside its recurrent layers, so it can't go token by token",
            "Export it with all of its state as inputs and outputs, or pass --no-state",
        )
    if scores and length > 1 and not (manifest.streamable and _long_axes(scores)[:-1] == [length]):
        raise _one_at_a_time(tokens, f"the model can't score each of its {length} tokens in turn")
    probabilities = scores is not None and _is_softmax(network, scores.name)
    return Roles(tokens, companions, streams, scores, probabilities)


def _blocked(subject: str, cause: str, remedy: str) -> BlockedError:
    return BlockedError([Blocker(subject, cause, remedy)])


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _is_batch(tokens: Tensor, network: Network) -> bool:
    time = network.stream_axes.get(tokens.name)
    return time is not None and tokens.shape[time] != math.prod(tokens.shape)


def _one_at_a_time(tokens: Tensor, cause: str) -> BlockedError:
    ones = "x".join("1" * len(tokens.shape))
    remedy = f"Pass --shape {tokens.name}={ones}, or for an encoder a batch of 1 and its length"
    return _blocked(f"input {tokens.name!r} of shape {tokens.shape}", cause, remedy)


def _inputs(inputs: list[Tensor]) -> tuple[Tensor, tuple[tuple[Tensor, str], ...]]:
    kinds = {
        tensor: next((kind for kind, name in _COMPANIONS.items() if name.search(tensor.name)), None)
        for tensor in inputs
    }
    integers = [tensor for tensor in inputs if np.dtype(tensor.dtype).kind in "iu"]
    if not integers:
        cause = "it has no integer input for token ids"
        raise _blocked("the model", cause, "Export it with its embedding, or drop --tokenizer")
    tokens = min(integers, key=lambda tensor: kinds[tensor] is not None)
    companions = []
    for tensor in (tensor for tensor in inputs if tensor != tokens):
        kind = kinds[tensor]
        size = 1 if kind == "length" else math.prod(tokens.shape)
        if kind is None or math.prod(tensor.shape) != size or tensor.dtype == "float16":
            raise _blocked(
                f"input {tensor.name!r}",
                f"it is no mask, type, position or length of the tokens in {tokens.name!r}",
                f"Fix it with --const {tensor.name}=VALUE, carry it with --state "
                f"{tensor.name}=OUTPUT, or fill it with --encoder DIR",
            )
        companions.append((tensor, kind))
    return tokens, tuple(companions)


def _check_fit(manifest: Manifest, tokens: Tensor, vocabulary: Vocabulary) -> int:
    """Return the embedding's rows, which a tokenizer.json may leave padded."""
    size = vocabulary.size
    highs = [check.high for check in manifest.index_checks if check.input == tokens.name]
    rows = min((high + 1 for high in highs if high < _LARGEST_TABLE), default=size)
    most = size if vocabulary.plain else aligned(size + size // 100, _EMBEDDING_PADDING)
    if not size <= rows <= most:
        cause = f"its embedding has {rows} rows"
    elif size - 1 > np.iinfo(tokens.dtype).max:
        cause = f"its input is {tokens.dtype}"
    else:
        return rows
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


def _is_softmax(network: Network, output: str) -> bool:
    node = next(value for value in network.model.graph.outputs if value.name == output).producer()
    while node is not None and node.op_type in _KEEPS_VALUES and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Softmax"

"""Finds out whether a network predicts tokens, makes samples for one, and measures perplexity.

Random tokens say little about such a model. Without the user's samples, the float model therefore
writes its own text, which needs no tokenizer and is in whichever language it knows.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.decoders import earlier_tokens
from glowbridge.graph.network import Network, is_open, shape_of
from glowbridge.graph.traits import DATA_MOVEMENT
from glowbridge.graph.traversal import reachable
from glowbridge.graph.values import dtype_of, input_shape, name_of
from glowbridge.quantize.execution import open_model, result_names, run_cost, run_samples
from glowbridge.quantize.samples import Samples

_BUDGET = 5e11  # This is for running the float model, in multiply-adds.
_MAX_TOKENS = 256
# A new text starts after so many tokens. An encoder-decoder runs its encoder again for each one.
_TEXT_TOKENS, _TRANSLATION_TOKENS = 96, 12
_START_KEYS = ("decoder_start_token_id", "bos_token_id")


@dataclass(frozen=True)
class LanguageModel:
    """A stateful network that takes a token, and scores each row of its embedding as the next."""

    token: str
    scores: str
    vocabulary: int
    earlier: str | None  # the input for a block of tokens before that one
    is_causal: bool  # It is False for an encoder-decoder.

    @classmethod
    def of(cls, network: Network) -> Self | None:
        graph, earlier = network.model.graph, earlier_tokens(network)
        carried = {earlier, *(state.input for state in network.states)}
        inputs = [value for value in graph.inputs if value.name not in carried]
        if not network.states or (len(inputs) > 1 and not network.handed_on):
            return None
        results = [y for y in graph.outputs if y.name in result_names(network) and not is_open(y)]
        pairs = [
            cls(name_of(x), name_of(y), size, earlier, is_causal=len(inputs) == 1)
            for x in inputs
            if dtype_of(x).kind in "iu" and not is_open(x) and math.prod(shape_of(x)) == 1
            for y in results
            if dtype_of(y).kind == "f" and (size := math.prod(shape_of(y))) in _embedding_rows(x)
        ]
        return pairs[0] if len(pairs) == 1 else None

    def first_token(self, sample: Arrays) -> int:
        """Returns the token that the step before this sample's had to predict."""
        earlier = sample.get(self.earlier or self.token, sample[self.token])
        return int((earlier if earlier.size else sample[self.token]).flat[0])

    def generate(
        self, network: Network, seeded: Sequence[Arrays], config: Mapping[str, object]
    ) -> Samples:
        """Samples texts from the float model. Each gets its other inputs from one of `seeded`."""
        length = _TEXT_TOKENS if self.is_causal else _TRANSLATION_TOKENS
        count = int(np.clip(_BUDGET / run_cost(network), length, _MAX_TOKENS))
        starts = [x for x in map(config.get, _START_KEYS) if x in range(self.vocabulary)]
        random, names = np.random.default_rng(0), result_names(network)
        resets = {state.input: state.reset for state in network.states}
        samples: list[Arrays] = []
        results: list[Arrays] = []

        def steps() -> Iterator[Arrays]:
            for index in range(count):
                given = seeded[index // length % len(seeded)]
                sample = {k: x for k, x in given.items() if k != self.earlier and k not in resets}
                if index % length:
                    odds = np.exp(log_probabilities(results[-1][self.scores]))
                    token = np.searchsorted(np.nancumsum(odds)[:-1], random.random())
                    sample[self.token] = np.full_like(given[self.token], token)
                else:
                    sample |= resets
                    if starts:
                        sample[self.token] = np.full_like(given[self.token], starts[0])
                samples.append(sample)
                yield sample

        for _, outputs in run_samples(network, open_model(network), steps()):
            results.append({name: outputs[name] for name in names})
        return Samples((), samples, "generated", expected=results)


def _embedding_rows(tokens: ir.Value) -> set[int]:
    """Returns the sizes of the tables that this input indexes."""

    def moved(value: ir.Value) -> list[ir.Value]:
        nodes = (node for node in value.consumers() if node.op_type in {*DATA_MOVEMENT, "Cast"})
        return [y for node in nodes for y in node.outputs if y.dtype and y.dtype.is_integer()]

    uses = (use for value in reachable([tokens], moved) for use in value.uses())
    return {input_shape(node)[0] for node, index in uses if (node.op_type, index) == ("Gather", 1)}


def log_probabilities(scores: Array) -> Array:
    """Converts logits, or probabilities that add up to 1."""
    scores = scores.reshape(-1).astype(np.float64)
    with np.errstate(all="ignore"):
        if scores.min() >= 0 and abs(scores.sum() - 1) < 0.05:
            scores = np.log(np.maximum(scores, np.finfo(np.float32).tiny))
        shifted = scores - scores.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))


class PerplexityStats:
    """Adds up both models' losses on the next token."""

    def __init__(self) -> None:
        self.count, self._losses = 0, np.zeros(2)

    def add(self, actual: Array, expected: Array, token: int | None) -> None:
        """Without a `token`, the loss is the mean over all that the float model might sample."""
        logs = np.array([log_probabilities(actual), log_probabilities(expected)])
        if token is None:
            possible = np.exp(logs[1]) > 0
            losses = -logs[:, possible] @ np.exp(logs[1, possible])
        else:
            losses = -logs[:, token % logs.shape[1]]
        if np.isfinite(losses[1]):
            self.count, self._losses = self.count + 1, self._losses + losses

    @property
    def perplexities(self) -> tuple[float, float]:
        """The quantized model's and the float model's. The first is huge if a score was NaN."""
        means = np.fmin(self._losses / max(self.count, 1), math.log(np.finfo(np.float32).max))
        return math.exp(means[0]), math.exp(means[1])

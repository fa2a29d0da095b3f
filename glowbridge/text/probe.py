"""Runs the original model on seeded random tokens, to see which of them affect its result.

`auxiliary_inputs.py` and `padding.py` base their decisions on these experiments.
"""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from glowbridge.core.arrays import Arrays
from glowbridge.graph.cost import multiply_adds
from glowbridge.options.text import Side
from glowbridge.text.feeder import Feeder, Roles, TokenBlock, strip_padding
from glowbridge.text.graph_queries import compared_ids
from glowbridge.text.reference_model import TIGHT_RTOL, ReferenceModel, max_error
from glowbridge.text.sample_texts import ordinary_ids
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.post_processor import Template

# The sample texts together take at most this many multiply-adds, unless `_MIN_TEXTS` need more.
_BUDGET = 1e9
_MIN_TEXTS, _MAX_TEXTS = 3, 12
_MAX_DISTINCT_IDS = 256
_MAX_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class Sample:
    """A short text, and two different rows of tokens that pad it to the compiled length."""

    ids: list[int]
    other_ids: list[int]  # another text of the same length
    fillers: tuple[list[int], list[int]]

    def padded(self, side: Side) -> list[TokenBlock]:
        """The text padded with each of the two fillers."""
        return [TokenBlock.padded(self.ids, filler, side) for filler in self.fillers]

    def padded_with(self, token: int, side: Side) -> TokenBlock:
        return TokenBlock.padded(self.ids, [token] * len(self.fillers[0]), side)


@dataclass
class Probe:
    """Runs the reference model on seeded sample texts, and caches the results."""

    original: ReferenceModel
    feeder: Feeder
    vocabulary: Vocabulary
    template: Template
    pads: Sequence[int]  # the ids that may be the padding token

    def __post_init__(self) -> None:
        self.network = self.original.network
        special = {*self.template.ids, *self.pads, *compared_ids(self.network, self.feeder.tokens)}
        ids = ordinary_ids(self.vocabulary.tokenizer, special, at_least=2)
        self._ordinary = random.Random(0).sample(ids, min(len(ids), _MAX_DISTINCT_IDS))
        self._random = random.Random(0)
        self._results: dict[tuple[object, ...], Arrays] = {}
        self._cache_bytes = 0
        self.samples = list(self._samples())

    def draw(self, count: int) -> list[int]:
        """Draws `count` random ids, including the tokenizer's special tokens if they fit."""
        prefix, suffix = self.template.prefix, self.template.suffix
        if count <= len(prefix) + len(suffix):
            prefix = suffix = ()
        words = self._random.choices(self._ordinary, k=count - len(prefix) - len(suffix))
        return [*prefix, *words, *suffix]

    def run(self, block: TokenBlock, roles: Roles, unmasked: Collection[str] = ()) -> Arrays:
        """Runs one block. The inputs in `unmasked` are filled as though the padding were text."""
        key = (block, frozenset(roles.items()), frozenset(unmasked))
        if key not in self._results:
            whole = TokenBlock.of(block.ids)
            inputs = self.feeder.inputs(block, roles)
            inputs |= {name: self.feeder.filled(name, roles[name], whole) for name in unmasked}
            if self._cache_bytes > _MAX_CACHE_BYTES:
                self._results, self._cache_bytes = {}, 0
            self._results[key] = self.original.probe(inputs)
            self._cache_bytes += sum(array.nbytes for array in self._results[key].values())
        return self._results[key]

    def difference(self, roles: Roles, *blocks: TokenBlock) -> float:
        """The largest relative error between the outputs for two blocks, padding aside."""
        results = ({k: strip_padding(x, b) for k, x in self.run(b, roles).items()} for b in blocks)
        return max_error(*results)

    def ignores_padding(self, roles: Roles, side: Side) -> bool:
        """Whether the tokens at padded positions have no effect on the outputs for the text."""
        return all(self.difference(roles, *s.padded(side)) <= TIGHT_RTOL for s in self.samples)

    def reads_text(self, roles: Roles, side: Side) -> bool:
        """Whether changing the text changes the result."""
        return any(effect > TIGHT_RTOL for effect in self.text_effects(roles, side))

    def text_effects(self, roles: Roles, side: Side) -> Iterator[float]:
        """Yields, for each sample, how far the result moves for another text of the same length."""
        for sample in self.samples:
            other = TokenBlock.padded(sample.other_ids, sample.fillers[0], side)
            yield self.difference(roles, sample.padded(side)[0], other)

    def other_than(self, token: int) -> int:
        """Draws an ordinary id that differs from `token`, if there is one."""
        return self._random.choice([index for index in self._ordinary if index != token] or [token])

    def _different_ids(self, ids: list[int]) -> list[int]:
        return [token if token in self.template.ids else self.other_than(token) for token in ids]

    def _samples(self) -> Iterator[Sample]:
        length = self.feeder.length
        if length == 1:
            return
        work = sum(map(multiply_adds, self.network.model.graph))
        count = max(_MIN_TEXTS, min(_MAX_TEXTS, int(_BUDGET / max(work, 1))))
        shortest = min(len(self.template.ids) + 1, length - 1)
        sizes = [max(length // 2, shortest), shortest, length - 1]
        sizes += [self._random.randint(shortest, length - 1) for _ in range(count - len(sizes))]
        for size in sizes:
            filler = self._random.choices(self._ordinary, k=length - size)
            ids = self.draw(size)
            yield Sample(ids, self._different_ids(ids), (filler, self._different_ids(filler)))

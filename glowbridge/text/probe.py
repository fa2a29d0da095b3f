"""Runs the original model on seeded tokens, to see which of them affect its result."""

import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from glowbridge.graph.cost import multiply_adds
from glowbridge.options.text import Role, Side
from glowbridge.text.feeder import Arrays, Feeder, TokenBlock, strip_padding
from glowbridge.text.graph_queries import compared_ids
from glowbridge.text.reference_model import TIGHT_TOLERANCE, ReferenceModel, max_error
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.post_processor import Template

Roles = Mapping[str, Role]

# One question takes at most this many multiply-adds, unless the fewest texts need more.
_BUDGET = 1e9
_MIN_TEXTS, _MAX_TEXTS = 3, 12
_MAX_CACHE_BYTES = 128 << 20  # bytes of earlier results


@dataclass(frozen=True)
class Sample:
    """A short text, with two unlike rows of tokens to fill the rest of a call."""

    ids: list[int]
    other_ids: list[int]  # of another text that is as long
    fillers: tuple[list[int], list[int]]

    def padded(self, side: Side) -> list[TokenBlock]:
        return [TokenBlock.padded(self.ids, filler, side) for filler in self.fillers]

    def padded_with(self, token: int, side: Side) -> TokenBlock:
        return TokenBlock.padded(self.ids, [token] * len(self.fillers[0]), side)


class Probe:
    def __init__(
        self,
        original: ReferenceModel,
        feeder: Feeder,
        vocabulary: Vocabulary,
        template: Template,
        pads: Collection[int],
    ) -> None:
        self.original, self.feeder, self._template = original, feeder, template
        special = {
            *template.prefix,
            *template.suffix,
            *compared_ids(original.network, feeder.tokens),
        }
        self._ordinary = _ordinary_ids(vocabulary, special.union(pads))
        self._random = random.Random(0)
        self._results: dict[tuple[object, ...], Arrays] = {}
        self._cache_bytes = 0
        self.samples = list(self._samples())

    def draw(self, count: int) -> list[int]:
        """A text of so many tokens, with the tokenizer's special tokens where they fit."""
        prefix, suffix = self._template.prefix, self._template.suffix
        if count <= len(prefix) + len(suffix):
            prefix = suffix = ()
        words = self._random.choices(self._ordinary, k=count - len(prefix) - len(suffix))
        return [*prefix, *words, *suffix]

    def run(self, block: TokenBlock, roles: Roles, unmasked: Collection[str] = ()) -> Arrays:
        """The inputs in `unmasked` are filled as though the padding were a part of the text."""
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

    def ignores_padding(self, roles: Roles, side: Side) -> bool:
        """Whether the tokens in padded places have no effect on the text's part of any output."""
        for sample in self.samples:
            first, second = (self.run_unpadded(block, roles) for block in sample.padded(side))
            if max_error(first, second) > TIGHT_TOLERANCE:
                return False
        return True

    def reads_text(self, roles: Roles, side: Side) -> bool:
        return any(effect > TIGHT_TOLERANCE for effect in self.text_effects(roles, side))

    def text_effects(self, roles: Roles, side: Side) -> Iterator[float]:
        """How far the result moves for another text of the same length."""
        for sample in self.samples:
            block = sample.padded(side)[0]
            other = TokenBlock.padded(sample.other_ids, sample.fillers[0], side)
            yield max_error(*(self.run_unpadded(each, roles) for each in (block, other)))

    def run_unpadded(self, block: TokenBlock, roles: Roles) -> Arrays:
        return {name: strip_padding(array, block) for name, array in self.run(block, roles).items()}

    def other_than(self, token: int) -> int:
        return self._random.choice([index for index in self._ordinary if index != token] or [token])

    def _different_ids(self, ids: list[int]) -> list[int]:
        special = {*self._template.prefix, *self._template.suffix}
        return [token if token in special else self.other_than(token) for token in ids]

    def _samples(self) -> Iterator[Sample]:
        length = self.feeder.length
        if length == 1:
            return
        work = sum(map(multiply_adds, self.original.network.model.graph))
        count = max(_MIN_TEXTS, min(_MAX_TEXTS, int(_BUDGET / max(work, 1))))
        shortest = min(len(self._template.prefix) + len(self._template.suffix) + 1, length - 1)
        sizes = [max(length // 2, shortest), shortest, length - 1]
        sizes += [self._random.randint(shortest, length - 1) for _ in range(count - len(sizes))]
        for size in sizes:
            filler = self._random.choices(self._ordinary, k=length - size)
            ids = self.draw(size)
            yield Sample(ids, self._different_ids(ids), (filler, self._different_ids(filler)))


def _ordinary_ids(vocabulary: Vocabulary, special: Collection[int]) -> list[int]:
    """Up to 256 ids to make texts of. A model may treat a special token as no other."""
    tokenizer = vocabulary.tokenizer
    marked = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    marked.update(special)
    ids = sorted(tokenizer.get_vocab().values())
    ordinary = [index for index in ids if index not in marked]
    ids = ordinary if len(ordinary) > 1 else ids
    return random.Random(0).sample(ids, min(len(ids), 256))

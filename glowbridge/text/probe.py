"""Runs the original model on seeded tokens, to see which of them affect its result."""

import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from glowbridge.graph.cost import multiply_adds
from glowbridge.options.text import Role, Side
from glowbridge.text.feeding import Arrays, Feeder, Slots, text_part
from glowbridge.text.original import SAME_LENGTH, Original, largest_gap
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.framing import Frame
from glowbridge.text.tracing import compared_ids

Roles = Mapping[str, Role]

# One question takes at most this many multiply-adds, unless the fewest texts need more.
_BUDGET = 1e9
_FEWEST_TEXTS, _MOST_TEXTS = 3, 12
_MOST_REMEMBERED = 128 << 20  # bytes of earlier results


@dataclass(frozen=True)
class Sample:
    """A short text, with two unlike rows of tokens to fill the rest of a call."""

    ids: list[int]
    other_ids: list[int]  # of another text that is as long
    fillers: tuple[list[int], list[int]]

    def padded(self, side: Side) -> list[Slots]:
        return [Slots.padded(self.ids, filler, side) for filler in self.fillers]

    def padded_with(self, token: int, side: Side) -> Slots:
        return Slots.padded(self.ids, [token] * len(self.fillers[0]), side)


class Probe:
    def __init__(
        self,
        original: Original,
        feeder: Feeder,
        vocabulary: Vocabulary,
        frame: Frame,
        pads: Collection[int],
    ) -> None:
        self.original, self.feeder, self._frame = original, feeder, frame
        special = {*frame.opening, *frame.closing, *compared_ids(original.network, feeder.tokens)}
        self._ordinary = _ordinary_ids(vocabulary, special.union(pads))
        self._random = random.Random(0)
        self._results: dict[tuple[object, ...], Arrays] = {}
        self._remembered = 0
        self.samples = list(self._samples())

    def draw(self, count: int) -> list[int]:
        """A text of so many tokens, with the tokenizer's special tokens where they fit."""
        opening, closing = self._frame.opening, self._frame.closing
        if count <= len(opening) + len(closing):
            opening = closing = ()
        words = self._random.choices(self._ordinary, k=count - len(opening) - len(closing))
        return [*opening, *words, *closing]

    def run(self, slots: Slots, roles: Roles, unaware: Collection[str] = ()) -> Arrays:
        """The inputs in `unaware` are filled as though the padding were a part of the text."""
        key = (slots, frozenset(roles.items()), frozenset(unaware))
        if key not in self._results:
            whole = Slots.of(slots.ids)
            inputs = self.feeder.inputs(slots, roles)
            inputs |= {name: self.feeder.filled(name, roles[name], whole) for name in unaware}
            if self._remembered > _MOST_REMEMBERED:
                self._results, self._remembered = {}, 0
            self._results[key] = self.original.probe(inputs)
            self._remembered += sum(array.nbytes for array in self._results[key].values())
        return self._results[key]

    def hides_padding(self, roles: Roles, side: Side) -> bool:
        """Whether the tokens in padded places have no effect on the text's part of any output."""
        for sample in self.samples:
            first, second = (self.text_parts(slots, roles) for slots in sample.padded(side))
            if largest_gap(first, second) > SAME_LENGTH:
                return False
        return True

    def reads_text(self, roles: Roles, side: Side) -> bool:
        return any(effect > SAME_LENGTH for effect in self.text_effects(roles, side))

    def text_effects(self, roles: Roles, side: Side) -> Iterator[float]:
        """How far the result moves for another text of the same length."""
        for sample in self.samples:
            slots = sample.padded(side)[0]
            other = Slots.padded(sample.other_ids, sample.fillers[0], side)
            yield largest_gap(*(self.text_parts(each, roles) for each in (slots, other)))

    def text_parts(self, slots: Slots, roles: Roles) -> Arrays:
        return {name: text_part(array, slots) for name, array in self.run(slots, roles).items()}

    def other_than(self, token: int) -> int:
        return self._random.choice([index for index in self._ordinary if index != token] or [token])

    def _unlike(self, ids: list[int]) -> list[int]:
        framing = {*self._frame.opening, *self._frame.closing}
        return [token if token in framing else self.other_than(token) for token in ids]

    def _samples(self) -> Iterator[Sample]:
        length = self.feeder.length
        if length == 1:
            return
        work = sum(map(multiply_adds, self.original.network.model.graph))
        count = max(_FEWEST_TEXTS, min(_MOST_TEXTS, int(_BUDGET / max(work, 1))))
        shortest = min(len(self._frame.opening) + len(self._frame.closing) + 1, length - 1)
        sizes = [max(length // 2, shortest), shortest, length - 1]
        sizes += [self._random.randint(shortest, length - 1) for _ in range(count - len(sizes))]
        for size in sizes:
            filler = self._random.choices(self._ordinary, k=length - size)
            ids = self.draw(size)
            yield Sample(ids, self._unlike(ids), (filler, self._unlike(filler)))


def _ordinary_ids(vocabulary: Vocabulary, special: Collection[int]) -> list[int]:
    """Up to 256 ids to make texts of. A model may treat a special token as no other."""
    library = vocabulary.library
    marked = {i for i, token in library.get_added_tokens_decoder().items() if token.special}
    marked.update(special)
    ids = sorted(library.get_vocab().values())
    ordinary = [index for index in ids if index not in marked]
    ids = ordinary if len(ordinary) > 1 else ids
    return random.Random(0).sample(ids, min(len(ids), 256))

"""Conversations on which a chat template is probed and checked."""

import itertools
import random
from collections.abc import Iterator, Sequence

from glowbridge.bundle.generation import CHAT_ROLES
from glowbridge.text.chat.template import Message

Roles = tuple[str, ...]
_FRAGMENTS = (
    *(
        "What is",
        "the",
        "Answer",
        "café",
        "12345",
        "東京",
        "😀",
        "?",
        "don't",
        '"a\\b"',
        "<b>&",
        "{{",
    ),
    *(" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\x1c"),
)


def usual_orders(most_turns: int) -> list[Roles]:
    """The user and the assistant take turns, with or without a system message before them."""
    turns = [("user", "assistant") * count + ("user",) for count in range(most_turns)]
    return [start + each for each in turns for start in ((), ("system",))]


def all_orders(longest: int) -> list[Roles]:
    lengths = range(1, longest + 1)
    return [roles for count in lengths for roles in itertools.product(CHAT_ROLES, repeat=count)]


def seeded_conversations(count: int, words: Sequence[str] = ()) -> Iterator[list[Message]]:
    """Two in three have a usual order. Contents may be blank, long, or hold any of `words`."""
    draw, usual = random.Random(0), usual_orders(7)
    for number in range(count):
        roles = draw.choice(usual) if number % 3 else draw.choices(CHAT_ROLES, k=draw.randint(1, 7))
        fragments = [*_FRAGMENTS, *draw.sample(words, min(len(words), 2))]
        sizes = draw.choices((0, 1, 3, 8, 600), (2, 6, 20, 20, 1), k=len(roles))
        yield [
            (role, "".join(draw.choices(fragments, k=size)))
            for role, size in zip(roles, sizes, strict=True)
        ]

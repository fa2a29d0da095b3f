"""Primitives that check values, branch or loop, and the functions that walk nested blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from glowbridge.backends.builtin.ir.primitives.base import Primitive
from glowbridge.backends.builtin.ir.views import View
from glowbridge.bundle.compiled import Status


@dataclass(eq=False)
class CheckRange(Primitive):
    """Ends the run with the error `status` unless every value lies in `low..high`."""

    values: View
    low: int
    high: int
    status: Status = Status.INDEX_OUT_OF_RANGE


@dataclass(eq=False)
class Block:
    """One body of a ControlFlow. Of what it writes, only `results` is read from outside."""

    primitives: list[Primitive]
    results: list[View]


@dataclass(eq=False)
class ControlFlow(Primitive):
    """Writes `outs` by running its blocks, which may write an element more than once."""

    LABELS: ClassVar[tuple[str, ...]]  # what the printer calls its blocks
    outs: list[View]
    blocks: tuple[Block, ...]

    def inner(self) -> Iterator[Primitive]:
        return (primitive for block in self.blocks for primitive in block.primitives)

    def writes(self) -> list[View]:
        return self.outs

    def reads(self) -> list[View]:
        return super().reads() + [view for inner in self.inner() for view in inner.reads()]

    def replace_views(self, change: Callable[[View], View]) -> None:
        super().replace_views(change)
        self.outs = list(map(change, self.outs))
        for inner in self.inner():
            inner.replace_views(change)


@dataclass(eq=False)
class Branch(ControlFlow):
    """Runs its first block if `condition` holds, and otherwise its second."""

    LABELS = ("then", "else")
    condition: View


@dataclass(eq=False)
class Loop(ControlFlow):
    """A counted loop with an early exit.

    Its three blocks set the initial state, run one iteration, and copy the new state over the old.
    The last two run `trip_count` times, or until `condition` is false. `counter` is one int64.
    """

    LABELS = ("entry", "body", "latch")
    trip_count: int
    counter: View
    condition: View


def rewrite_blocks(
    primitives: list[Primitive], rewrite: Callable[[list[Primitive]], list[Primitive]]
) -> list[Primitive]:
    """Apply `rewrite` to each nested block, and then to `primitives` themselves."""
    for control in primitives:
        for block in control.blocks if isinstance(control, ControlFlow) else ():
            block.primitives = rewrite_blocks(block.primitives, rewrite)
    return rewrite(primitives)


def flatten(primitives: list[Primitive]) -> Iterator[Primitive]:
    """Yield each primitive, followed by those that are nested in it."""
    for primitive in primitives:
        yield primitive
        if isinstance(primitive, ControlFlow):
            yield from flatten(list(primitive.inner()))

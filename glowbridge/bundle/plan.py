"""The manifest's record of the built-in back end's kernel calls and memory plan.

Nothing needs it to run a bundle. `inspect --html` and the errors of `--max-ram` and `--max-flash`
use it to show where the memory goes.
"""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from glowbridge.core.strings import short_layer_name


class PlannedCall(BaseModel, frozen=True):
    """One kernel call, and what it costs."""

    layers: tuple[str, ...]  # The names of the model's layers that it computes.
    kernel: str
    multiply_adds: NonNegativeInt = 0  # For one execution in a Loop, and all in a row loop.
    weights: NonNegativeInt = 0  # The bytes of the constant region that it is the first to read.
    tasks: PositiveInt = 1  # The most parts that `--threads` divides it into.

    @property
    def title(self) -> str:
        return ", ".join(dict.fromkeys(map(short_layer_name, self.layers))) or "a copy to an output"


class PlannedBuffer(BaseModel, frozen=True):
    """A range of the activations region that is live from call `first` to `last`, inclusive."""

    offset: NonNegativeInt
    size: NonNegativeInt
    first: NonNegativeInt
    last: NonNegativeInt
    # If `first` is a loop, this is the call inside it that writes the buffer.
    writer: NonNegativeInt | None = Field(default=None, exclude_if=lambda x: x is None)


class Alternative(BaseModel, frozen=True):
    """One of the plans that the compiler found, which trade instructions for RAM."""

    activations: NonNegativeInt  # The exact bytes.
    instructions: PositiveInt  # The compiler's estimate, for one call of the bundle.
    loops: NonNegativeInt  # The chains of layers that it runs a few rows at a time.
    looped_layers: NonNegativeInt


class Tradeoff(BaseModel, frozen=True):
    """Flash that some layers spend to run faster. Both figures are the compiler's estimates."""

    kind: Literal["Winograd weights", "Winograd code", "look-up table", "tree code"]
    layers: tuple[str, ...]
    part: NonNegativeInt = 0  # It tells apart a layer's sets of weights, such as its directions.
    extra_bytes: NonNegativeInt
    saved_cycles: NonNegativeInt

    @property
    def key(self) -> tuple[str, ...]:
        """What identifies it from one compile of a model to the next."""
        return self.kind, str(self.part), *self.layers

    @property
    def cycles_per_byte(self) -> float:
        return self.saved_cycles / max(self.extra_bytes, 1)


def merged(tradeoffs: Iterable[Tradeoff]) -> tuple[Tradeoff, ...]:
    """Join those of one key. The bands of a layer share their bytes, and each saves its time."""
    found: dict[tuple[str, ...], Tradeoff] = {}
    for each in tradeoffs:
        earlier = found[each.key].saved_cycles if each.key in found else 0
        found[each.key] = each.model_copy(update={"saved_cycles": earlier + each.saved_cycles})
    return tuple(found.values())


class Sharing(BaseModel, frozen=True):
    """How much of a bundle's work `--threads` divides into tasks."""

    threads: int
    calls: int
    divided_calls: int
    divided_share: float  # The divided calls' fraction of all the multiply-adds.


class Plan(BaseModel, frozen=True):
    calls: tuple[PlannedCall, ...] = ()
    buffers: tuple[PlannedBuffer, ...] = ()
    peak: NonNegativeInt = 0  # The index of the call that needs the most activation memory.
    tradeoffs: tuple[Tradeoff, ...] = Field(default=(), exclude_if=lambda x: not x)
    # All the plans, the fastest first, or none if no other was found or looked for.
    alternatives: tuple[Alternative, ...] = Field(default=(), exclude_if=lambda x: not x)
    # For each run-time length, the values at which a kernel's tile is just full, for verification.
    tile_edges: dict[str, tuple[NonNegativeInt, ...]] = Field(
        default={}, exclude_if=lambda x: not x
    )

    def sharing(self, threads: int) -> Sharing:
        divided = [call for call in self.calls if call.tasks > 1]
        part, whole = (sum(call.multiply_adds for call in x) for x in (divided, self.calls))
        return Sharing(
            threads=threads,
            calls=len(self.calls),
            divided_calls=len(divided),
            divided_share=part / (whole or 1),
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        ends = [end for x in self.buffers for end in (x.first, x.last, x.writer or 0)]
        if (self.calls or ends) and max([self.peak, *ends]) >= len(self.calls):
            raise ValueError("it refers to a call that it doesn't list")
        return self

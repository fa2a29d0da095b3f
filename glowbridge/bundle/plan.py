"""The manifest's record of the built-in back end's kernel calls and memory plan.

Nothing needs it to run a bundle. `inspect --html` and the errors of `--max-ram` and `--max-flash`
use it to show where the memory goes.
"""

from typing import Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from glowbridge.core.strings import short_layer_name


class PlannedCall(BaseModel, frozen=True):
    """One kernel call, and what it costs."""

    layers: tuple[str, ...]  # The names of the model's layers that it computes.
    kernel: str
    multiply_adds: NonNegativeInt = 0  # For one execution, even inside a loop.
    weights: NonNegativeInt = 0  # The bytes of the constant region that it is the first to read.

    @property
    def title(self) -> str:
        return ", ".join(dict.fromkeys(map(short_layer_name, self.layers))) or "a copy to an output"


class PlannedBuffer(BaseModel, frozen=True):
    """A range of the activations region that is live from call `first` to `last`, inclusive."""

    offset: NonNegativeInt
    size: NonNegativeInt
    first: NonNegativeInt
    last: NonNegativeInt


class Plan(BaseModel, frozen=True):
    calls: tuple[PlannedCall, ...] = ()
    buffers: tuple[PlannedBuffer, ...] = ()
    peak: NonNegativeInt = 0  # The index of the call that needs the most activation memory.
    # For each run-time length, the values at which a kernel's tile is just full, for verification.
    tile_edges: dict[str, tuple[NonNegativeInt, ...]] = Field(
        default={}, exclude_if=lambda x: not x
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        ends = [end for buffer in self.buffers for end in (buffer.first, buffer.last)]
        if (self.calls or ends) and max([self.peak, *ends]) >= len(self.calls):
            raise ValueError("it refers to a call that it doesn't list")
        return self

"""The built-in back end's kernel calls and memory plan, as the manifest holds them."""

from typing import Self

from pydantic import BaseModel, NonNegativeInt, model_validator


class PlannedCall(BaseModel, frozen=True):
    layers: tuple[str, ...]  # the model's names for what it computes
    kernel: str
    multiply_adds: NonNegativeInt = 0  # each time that it runs
    weights: NonNegativeInt = 0  # the bytes of the constant region that no earlier call reads

    @property
    def title(self) -> str:
        return ", ".join(self.layers) or "a copy to an output"


class PlannedBuffer(BaseModel, frozen=True):
    """Bytes of the activations, needed from call `first` to call `last`, both included."""

    offset: NonNegativeInt
    size: NonNegativeInt
    first: NonNegativeInt
    last: NonNegativeInt


class Plan(BaseModel, frozen=True):
    calls: tuple[PlannedCall, ...] = ()
    buffers: tuple[PlannedBuffer, ...] = ()
    peak: NonNegativeInt = 0  # the call that needs the most activations

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        ends = [end for buffer in self.buffers for end in (buffer.first, buffer.last)]
        if (self.calls or ends) and max([self.peak, *ends]) >= len(self.calls):
            raise ValueError("it refers to a call that it doesn't list")
        return self

"""The manifest's record of where a bundle's time depends on its data, for those with deadlines."""

from typing import Literal

from pydantic import BaseModel, Field

Cause = Literal[
    "Winograd fallback",
    "attention mask",
    "branch",
    "loop",
    "suppression",
    "search",
    "sort",
    "tree depth",
    "custom function",
    "region size",
    "sequence length",
    "computed length",
    "maths library",
    "denormals",
    "software floats",
]


class VariableTime(BaseModel, frozen=True):
    """One reason why some layers take longer on some inputs."""

    cause: Cause
    layers: tuple[str, ...] = ()  # It is empty if the cause is the CPU's float arithmetic.
    worst_case: str
    # The estimated time of the worst case, as a multiple of these layers' usual time.
    slowdown: float | None = Field(default=None, exclude_if=lambda x: x is None)

"""What a back end returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

from glowbridge.bundle.plan import Plan

if TYPE_CHECKING:
    from glowbridge.bundle.state import StateLayout

ALIGNMENT = 64


class Status(IntEnum):
    """What the entry point returns."""

    SUCCESS = 0
    INDEX_OUT_OF_RANGE = 1  # a token outside its embedding table, say
    CAPACITY_EXCEEDED = 2  # a cache has no room for another step
    BAD_LENGTH = 3  # of a short step
    DIVISION_BY_ZERO = 4  # of integers
    NOT_RESET = 5  # the mutable region was neither zeroed nor reset


@dataclass(frozen=True)
class IndexCheck:
    """A layer that makes the entry point fail when a value is outside `low..high`, inclusive."""

    layer: str
    low: int
    high: int
    input: str | None  # the model input that the values come straight from, if one does


@dataclass(frozen=True)
class FloatLayer:
    """A layer of a quantized model that doesn't run in integers."""

    layer: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Compiled:
    """An object that exports `int NAME(constantWeight, mutableWeight, activations)`.

    It exports that function under its `symbols.versioned` name too. Where `state` says so, the
    function starts by checking the state.
    """

    object_code: bytes
    constants: bytes  # the weights, then the reset values that `state` locates
    # Where each input and output lies in the mutable region: dense, row-major, in its own type.
    input_offsets: Mapping[str, int]
    output_offsets: Mapping[str, int]
    mutable_size: int
    activations_size: int
    state: "StateLayout | None" = None
    activations_lower_bound: int | None = None
    code_size: int | None = None  # the object's loaded sections, without its symbol tables
    index_checks: tuple[IndexCheck, ...] = ()
    longest_step: int | None = None  # given where the object also exports `NAME_run_n`, versioned
    float_layers: tuple[FloatLayer, ...] = ()
    plan: Plan = field(default_factory=Plan)
    extra_files: Mapping[str, bytes] = field(default_factory=dict)  # file name -> contents


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    """`size`, rounded up."""
    return -(-size // alignment) * alignment

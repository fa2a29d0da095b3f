"""What a Bundle needs from whatever executes its code."""

from collections.abc import Mapping
from typing import Protocol

from glowbridge.core.arrays import Array
from glowbridge.core.errors import BundleError

DIVIDED_BY_ZERO = "on these inputs, the model divides an integer by zero"


class IndexOutOfRangeError(Exception):
    """The entry point returned `Status.INDEX_OUT_OF_RANGE`."""


class CapacityError(Exception):
    """The entry point returned `Status.CAPACITY_EXCEEDED`."""


class FaultError(BundleError):
    """The bundle's code did what no input may make it do."""

    def __str__(self) -> str:
        return f"the bundle's code is faulty: {super().__str__()}"


class Runner(Protocol):
    """One instance of a bundle, with its own state. It starts reset."""

    def call(self, inputs: Mapping[str, Array], *, carry: bool) -> dict[str, Array]:
        """Run, or step if `carry`, on checked inputs, and return copies of the outputs.

        Only a step that succeeds changes the state, even where `inputs` holds some of it.
        """

    def reset(self) -> None:
        """Give the state its initial value."""

    def time_calls(self, count: int) -> float:
        """The seconds that `count` calls of the entry point take on the last inputs."""

"""The object that `glowbridge.compile` and `glowbridge.load` return."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import ArrayLike

from glowbridge.bundle.manifest import Manifest
from glowbridge.errors import BundleError, InputError
from glowbridge.network import Array
from glowbridge.runtime.emulators import EmulatedRunner
from glowbridge.runtime.inputs import checked_inputs, describe_bad_index
from glowbridge.runtime.runner import IndexOutOfRangeError, Runner


class Bundle:
    """A compiled model with its own state, which starts reset.

    Give inputs by keyword, or as one mapping where their names are not identifiers. State inputs
    are optional. A call that fails leaves the state as it was.
    """

    def __init__(self, path: Path, manifest: Manifest, runner: Runner) -> None:
        self.path = path  # the folder
        self.manifest = manifest
        self._runner = runner
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Bundle {self.manifest.name!r} for {self.manifest.target} in {self.path}>"

    def run(
        self, mapping: Mapping[str, ArrayLike] | None = None, /, **arrays: ArrayLike
    ) -> dict[str, Array]:
        """Compute the outputs. State that is given applies to this call only."""
        return self._call(checked_inputs(self.manifest, mapping, arrays), carry=False)

    def step(
        self, mapping: Mapping[str, ArrayLike] | None = None, /, **arrays: ArrayLike
    ) -> dict[str, Array]:
        """Compute the outputs and carry the state. State that is given replaces the carried one."""
        return self._call(checked_inputs(self.manifest, mapping, arrays), carry=True)

    def reset(self) -> None:
        """Give the state its initial value."""
        with self._lock:
            self._runner.reset()

    @property
    def _emulator(self) -> EmulatedRunner | None:
        return self._runner if isinstance(self._runner, EmulatedRunner) else None

    def _count_instructions(self, arrays: Mapping[str, ArrayLike]) -> int:
        """Of one emulated `run`."""
        inputs = checked_inputs(self.manifest, arrays, {})
        with self._running(inputs):
            count = self._emulator.count_instructions(inputs) if self._emulator else None
        if count is None:
            raise BundleError(
                f"only unicorn counts instructions, and it doesn't run {self.manifest.target} "
                "here; see `glowbridge targets`"
            )
        return count

    def _time_calls(self, count: int) -> float:
        """The seconds that `count` calls of the entry point take on the inputs last given."""
        with self._running({}):
            return self._runner.time_calls(count)

    def _call(self, inputs: Mapping[str, Array], *, carry: bool) -> dict[str, Array]:
        with self._running(inputs):
            return self._runner.call(inputs, carry=carry)

    @contextmanager
    def _running(self, inputs: Mapping[str, Array]) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except IndexOutOfRangeError:
                raise InputError(describe_bad_index(self.manifest.index_checks, inputs)) from None

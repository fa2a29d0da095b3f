"""Decides how many calls each check can afford, on the host and under an emulator.

The counts come from an estimate of the model's work and never from a clock, so that verification
gives the same result on a slow machine as on a fast one.
"""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from glowbridge.bundle.manifest import Manifest
from glowbridge.core.arrays import Arrays
from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.lengths import size_at
from glowbridge.graph.network import Network, shape_of
from glowbridge.runtime.emulators import CALL_SECONDS, EmulatedRunner
from glowbridge.runtime.unsupported import target_of
from glowbridge.targets import runs_here
from glowbridge.verify.quantized.tensors import find_quantized_tensors
from glowbridge.verify.report import NO_VERIFY_HINT, Emulated, Verification

# Costs on the host, in multiply-adds. The budget for a check is about a second on one core.
_BUDGET = 2e10
_CALL = 5e6
_LAYER = 5e4
_ELEMENT = 20
_CACHE_ELEMENT = 300
_FEWEST_LONG_CALLS = 2

# Limits under an emulator, in seconds as estimated from the table of targets.
_ALL_CHECKS = 15
_LONGEST_CALL = 300
_LONGEST_COUNTED_CALL = 3
# Extra seconds for a million multiply-adds, for which Glow's code needs more instructions.
_GLOW_EXTRA = 0.6
_INTEGERS = 0.2  # Seconds for a million 8-bit multiply-adds, which need no floating-point unit.
_EMULATED_ELEMENT = 3  # Writing one element costs as much as this many multiply-adds.
_TIMEOUT_FACTOR = 50
# Each sample costs a run and a step, a call from a random state, and two streams.
_STATEFUL_CALLS = 5
# A stream's signal costs this many times its full blocks, for short blocks, resets and the flush.
_STREAM_OVERHEAD = 3
_LOADER_STACK = 128  # A stream is measured through its loader, which the bound leaves out.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


def calls_within_budget(network: Network, least: int, most: int, runs: int = 1) -> int:
    """The number of calls for one check on the host. Each call runs the network `runs` times."""
    work = _CALL + runs * (_LAYER * len(network.model.graph) + _work(network, _ELEMENT))
    return max(least, min(most, int(_BUDGET / work)))


def lengths_within_budget(
    network: Network, chosen: Sequence[Mapping[str, int]], share: float
) -> Sequence[Mapping[str, int]]:
    """Of some choices of the run-time lengths, those that one check can afford.

    Together they cost as much as `share` calls at the longest. Earlier ones have first claim.
    """
    work, fixed = _symbolic_work(network, _ELEMENT), _CALL + _LAYER * len(network.model.graph)
    left, afforded = share * (fixed + int(work)), []
    # However short it is, a call copies and compares the whole of each cache.
    fixed += _CACHE_ELEMENT * sum(state.reset.size for state in network.states if state.cache)
    left = max(left, _FEWEST_LONG_CALLS * (fixed + int(work)))
    for lengths in chosen:
        if (cost := fixed + size_at(work, lengths)) <= left:
            left -= cost
            afforded.append(lengths)
    return afforded


def _work(network: Network, element_cost: int) -> float:
    return int(_symbolic_work(network, element_cost))


def _symbolic_work(network: Network, element_cost: int) -> int:
    """The network's multiply-adds, with `element_cost` more for each element that it writes."""
    graph = network.model.graph
    results = (value for node in graph for value in node.outputs if value.shape is not None)
    terms = Counter(map(multiply_adds, graph))  # Layers repeat, and adding extents is slow.
    for shape, count in Counter(map(shape_of, results)).items():
        terms[math.prod(shape)] += element_cost * count
    return sum(term * count for term, count in terms.items())


class EmulatedBudget:
    """The limits on verifying a bundle under an emulator, from the estimated time of a call."""

    def __init__(self, network: Network, seconds_per_million: float) -> None:
        self._call = max(_work(network, _EMULATED_ELEMENT), 1) / 1e6 * seconds_per_million
        self._stream = network.stream
        # The calls that one sample costs. A stream's sample is a signal.
        self._calls_per_sample: float = _STATEFUL_CALLS if network.states else 1
        if self._stream:
            self._calls_per_sample = self._blocks_in(self._stream.signal)

    @classmethod
    def of(cls, manifest: Manifest, network: Network) -> "EmulatedBudget | None":
        """The budget for a bundle, or None if it does not run under an emulator."""
        target = target_of(manifest)
        if target is None or target.emulation is None or runs_here(target):
            return None
        seconds = target.emulation.seconds + (0 if manifest.plan.calls else _GLOW_EXTRA)
        only_converts = all(layer.operator in _CONVERSIONS for layer in manifest.float_layers)
        is_integer = only_converts and find_quantized_tensors(network)
        return cls(network, min(seconds, _INTEGERS) if is_integer else seconds)

    def for_signals_of(self, length: int) -> "EmulatedBudget":
        """A stream's budget for signals of another length than the one at which it was read."""
        other = copy.copy(self)
        other._calls_per_sample = self._blocks_in(length)
        return other

    def _blocks_in(self, length: int) -> float:
        assert self._stream is not None
        return _STREAM_OVERHEAD * length / self._stream.block

    @property
    def refusal(self) -> str | None:
        """Why the bundle is too slow to emulate, or None if it isn't."""
        what, calls = ("signal", self._calls_per_sample) if self._stream else ("call", 1)
        if self._call * calls <= _LONGEST_CALL:
            return None
        return (
            f"one {what} would take about {self._call * calls / 60:,.0f} minutes to emulate; "
            "check the model on a target with faster arithmetic, or on the device"
        )

    @property
    def timeout_seconds(self) -> float:
        return min(CALL_SECONDS, round(60 + _TIMEOUT_FACTOR * self._call))

    def calls(self, most: int, runs: int) -> int:
        """The number of calls for one check.

        It is at least two, so that state is carried once and one input is partly zero.
        """
        sample = runs * self._call * self._calls_per_sample
        return max(2, min(most, int(_ALL_CHECKS / sample)))

    def with_measurements(
        self, verification: Verification, runner: EmulatedRunner, manifest: Manifest, inputs: Arrays
    ) -> Verification:
        """Add the stack use and the instruction count, or fail if the stack passed its bound.

        The count is for `inputs`. Those that it leaves out are as the last call had them.
        """
        if verification.status == "failed":
            return verification
        instructions = None
        if self._call <= _LONGEST_COUNTED_CALL:
            runner.reset()  # A full cache would end the run at once.
            instructions = runner.count_instructions(inputs)
        used, bound = runner.stack_used, manifest.memory.stack
        if (
            used is not None
            and bound is not None
            and used > bound + _LOADER_STACK * bool(self._stream)
        ):
            return Verification.failed(
                f"the stack reached {used:,} bytes, past its static bound of {bound:,}, so the "
                f"manifest's figure is too low. {NO_VERIFY_HINT}"
            )
        emulator = runner.emulation.emulator
        emulated = Emulated(emulator=emulator, stack_used=used, instructions=instructions)
        update = {"runner": f"the {emulator} emulator", "emulated": emulated}
        return verification.model_copy(update=update)

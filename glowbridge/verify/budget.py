"""How many calls a check makes. It follows from the model, never from a clock."""

import math

import onnx_ir as ir

from glowbridge.bundle.manifest import Manifest
from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.network import Network, static_shape
from glowbridge.runtime.emulators import CALL_SECONDS, EmulatedRunner
from glowbridge.runtime.unsupported import target_of
from glowbridge.targets import runs_here
from glowbridge.verify.inconclusive import NO_VERIFY_HINT
from glowbridge.verify.quantized import find_quantized_tensors
from glowbridge.verify.report import Emulated, Verification

# In multiply-adds, or what takes as long. The budget is about a second on one core.
_BUDGET = 2e10
_CALL = 5e6
_LAYER = 5e4
_ELEMENT = 20

# In seconds as the target's row estimates them, so that no count depends on a clock.
_ALL_CHECKS = 15
_LONGEST_CALL = 300
_LONGEST_COUNTED_CALL = 3
_GLOW_EXTRA = 0.6  # for a million multiply-adds, which take Glow's code more instructions
_INTEGERS = 0.2  # for a million multiply-adds of bytes, which need no floating-point unit
_EMULATED_ELEMENT = 3  # the multiply-adds that writing one result is worth
_TIMEOUT_FACTOR = 50
_STATEFUL_CALLS = 5  # for each sample: a run and a step, a random state, and two streams


def calls_within_budget(network: Network, least: int, most: int, runs: int = 1) -> int:
    """`runs` says how many times over each call works the network out."""
    work = _CALL + runs * sum(_work(node) for node in network.model.graph)
    return max(least, min(most, int(_BUDGET / work)))


def _work(node: ir.Node) -> float:
    results = sum(math.prod(static_shape(v)) for v in node.outputs if v.shape is not None)
    return _LAYER + _ELEMENT * results + multiply_adds(node)


class EmulatedBudget:
    def __init__(self, network: Network, seconds_per_million: float) -> None:
        graph = network.model.graph
        results = (value for node in graph for value in node.outputs if value.shape is not None)
        work = sum(map(multiply_adds, graph))
        work += _EMULATED_ELEMENT * sum(math.prod(static_shape(value)) for value in results)
        self._call = max(work, 1) / 1e6 * seconds_per_million
        self._stateful = bool(network.states)

    @classmethod
    def of(cls, manifest: Manifest, network: Network) -> "EmulatedBudget | None":
        """None where no emulator is involved."""
        target = target_of(manifest)
        if target is None or target.emulation is None or runs_here(target):
            return None
        extra = 0 if manifest.plan.calls else _GLOW_EXTRA
        seconds = target.emulation.seconds + extra
        return cls(
            network, min(seconds, _INTEGERS) if _is_integer_only(manifest, network) else seconds
        )

    @property
    def refusal(self) -> str | None:
        if self._call <= _LONGEST_CALL:
            return None
        return (
            f"one call would take about {self._call / 60:,.0f} minutes to emulate; "
            "check the model on a target with faster arithmetic, or on the device"
        )

    @property
    def timeout_seconds(self) -> float:
        return min(CALL_SECONDS, round(60 + _TIMEOUT_FACTOR * self._call))

    def calls(self, most: int, runs: int) -> int:
        """For one check. It takes two to see a state carried, or an input that is partly silent."""
        sample = runs * self._call * (_STATEFUL_CALLS if self._stateful else 1)
        return max(2, min(most, int(_ALL_CHECKS / sample)))

    def with_measurements(
        self, verification: Verification, runner: EmulatedRunner, manifest: Manifest
    ) -> Verification:
        """With what the emulator measured."""
        if verification.status == "failed":
            return verification
        instructions = None
        if self._call <= _LONGEST_COUNTED_CALL:
            runner.reset()  # A full cache would end the run at once.
            instructions = runner.count_instructions({})
        used, bound = runner.stack_used, manifest.memory.stack
        if used is not None and bound is not None and used > bound:
            return Verification.failed(
                f"the stack reached {used:,} bytes, past its static bound of {bound:,}, so the "
                f"manifest's figure is too low. {NO_VERIFY_HINT}"
            )
        emulated = Emulated(
            emulator=runner.emulation.emulator, stack_used=used, instructions=instructions
        )
        update = {"runner": f"the {emulated.emulator} emulator", "emulated": emulated}
        return verification.model_copy(update=update)


def _is_integer_only(manifest: Manifest, network: Network) -> bool:
    """Whether the bundle is a quantized one that at most converts floats."""
    in_float = {layer.operator for layer in manifest.float_layers}
    return bool(find_quantized_tensors(network)) and in_float <= {
        "QuantizeLinear",
        "DequantizeLinear",
    }

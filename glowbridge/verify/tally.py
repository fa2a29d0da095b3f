"""Compares the outputs of one check's calls, and keeps the score."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.wording import spell_dims
from glowbridge.graph.network import Network, static_shape
from glowbridge.verify import compare
from glowbridge.verify.compare import Trials
from glowbridge.verify.ranges import producer_before_rearranging
from glowbridge.verify.references import Reference
from glowbridge.verify.report import Check, Evidence, Fault, OutputResult
from glowbridge.verify.scales import History, largest_finite, scales_of


class Mismatch(Exception):
    """The bundle is wrong; the message says how."""

    def __init__(
        self,
        message: str,
        output: str | None = None,
        logits: bool = False,
        fault: Fault | None = None,
    ) -> None:
        super().__init__(message)
        self._output, self._logits, self._fault = output, logits, fault

    def evidence(self, arrays: Arrays) -> Evidence | None:
        if self._output is None:
            return None
        return Evidence(arrays, self._output, self._logits, self._fault)


@dataclass
class _Score:
    compared: int = 0
    loosened: int = 0
    error: float = 0.0
    is_proved: bool = False
    history: History = field(default_factory=History)


class Tally:
    def __init__(self, name: str, reference: Reference, network: Network) -> None:
        self._name = name
        self._reference = reference
        self._softmaxes = {v.name for v in network.model.graph.outputs if _is_softmax(v)}
        self._scores: dict[tuple[str, bool], _Score] = {}
        # With no values to take, a model has one result, so even an infinity proves it right.
        self._has_one_result = all(0 in static_shape(v) for v in network.model.graph.inputs)
        self._refusal: str | None = None
        self.calls = 0

    def skip(self, refusal: Exception) -> None:
        """The reference did not take a sample."""
        self._refusal = self._refusal or str(refusal)

    def add(
        self, actual: Arrays, expected: Arrays, measure: Callable[[], Trials], silent: bool = False
    ) -> set[str]:
        """Score one call, or raise `Mismatch`. Returns the outputs that needed the noise.

        A `silent` call, on nothing but zeros, can fail but proves nothing by itself.
        """
        self.calls += 1
        measure = cache(measure)
        loosened = set()
        for name, wanted in expected.items():
            if name not in actual:
                raise Mismatch(f"the bundle has no output {name!r}")
            if _layout(actual[name]) != _layout(wanted):
                raise Mismatch(f"output {name!r} is {_layout(actual[name])}, not {_layout(wanted)}")
            for logits in (False, True) if name in self._softmaxes else (False,):
                score = self._scores.setdefault((name, logits), _Score())
                before = score.compared
                if self._add_output(name, logits, actual[name], wanted, measure):
                    loosened.add(name)
                score.is_proved |= score.compared > before and not silent
        return loosened

    def result(self, failure: str | None = None, evidence: Evidence | None = None) -> Check:
        return Check(
            name=self._name,
            reference=self._reference.description,
            calls=self.calls,
            outputs=tuple(
                OutputResult(
                    name=name,
                    before_softmax=logits,
                    compared=score.compared,
                    loosened=score.loosened,
                    error=score.error,
                    is_proved=score.is_proved,
                )
                for (name, logits), score in self._scores.items()
            ),
            refusal=self._refusal,
            failure=failure,
            evidence=evidence,
        )

    def _add_output(
        self, name: str, logits: bool, actual: Array, wanted: Array, measure: Callable[[], Trials]
    ) -> bool:
        view = compare.before_softmax if logits else np.asarray
        actual, wanted = view(actual), view(wanted)
        score = self._scores[name, logits]
        gap = compare.distance(actual, wanted)
        exact = name in self._reference.exact
        scales = self._scales(name, logits, wanted, score.history)
        allowance = compare.plain_allowance(wanted, scales)
        allowance = replace(allowance, limit=0) if exact else allowance
        allowance = replace(allowance, proves=allowance.proves or self._has_one_result)
        loosened = not exact and bool(allowance.exceeded_by(gap).any())
        if loosened:
            trials = None if compare.has_overflowed(wanted) else measure()
            if trials is None:
                return True
            pairs = ((view(one[name]), view(other[name])) for one, other in trials if name in one)
            # Further trials could only loosen an allowance that is wide enough already.
            for allowance in compare.noisy_allowances(wanted, pairs, scales):
                if not allowance.exceeded_by(gap).any():
                    break

        wrong = allowance.exceeded_by(gap)
        if allowance.proves or wrong.any():
            # Leave out ties, whose jumps say nothing about accuracy.
            differs = gap > 0
            gaps, values = gap[differs], np.abs(wanted[differs].astype(np.float64))
            if gaps.size:
                shares = gaps / np.fmax(compare.largest_unmasked(wanted), np.nan_to_num(values))
                measured = shares[wrong[differs] | (shares <= compare.LOOSEST)]
                score.error = max(score.error, largest_finite(measured))
        if wrong.any():
            what = f"output {name!r}" + (" before its softmax" if logits else "")
            how = _worst(actual, wanted, np.where(wrong, gap, 0), allowance)
            raise Mismatch(f"{what} {how}", name, logits)
        score.compared += allowance.proves
        score.loosened += allowance.proves and loosened
        return loosened

    def _scales(self, name: str, logits: bool, wanted: Array, history: History) -> Array:
        if logits:
            return compare.scales_before_softmax(wanted)
        if name in self._softmaxes or wanted.dtype.kind != "f":
            # Small probabilities are compared by their logarithms, and integers must be equal.
            return np.full(wanted.shape, largest_finite(wanted))
        return scales_of(wanted, history.bound_after(wanted))


def _worst(actual: Array, wanted: Array, gap: Array, allowance: compare.Allowance) -> str:
    place = np.unravel_index(np.argmax(gap), gap.shape)
    limit = np.broadcast_to(allowance.limit, gap.shape)[place]
    return (
        f"differs in {np.count_nonzero(gap)} of {gap.size} values; at {[*map(int, place)]} the "
        f"bundle gives {actual[place]:.7g} and the reference {wanted[place]:.7g}, "
        f"where {limit:.2g} is allowed"
    )


def _layout(array: Array) -> str:
    return f"{array.dtype} {spell_dims(array.shape)}"


def _is_softmax(value: ir.Value) -> bool:
    node = producer_before_rearranging(value)
    return node is not None and node.op_type == "Softmax" and value.dtype == ir.DataType.FLOAT

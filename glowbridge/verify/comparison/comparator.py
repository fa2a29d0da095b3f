"""Compares the bundle's outputs with the reference's, call by call, for one check.

Each output is first compared within the default tolerance. Only if that fails is the model's
rounding noise measured, and the tolerance widened to it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.strings import format_shape
from glowbridge.graph.network import Network, is_open, shape_of
from glowbridge.verify.comparison import tolerance
from glowbridge.verify.comparison.scales import ScaleHistory, largest_finite, scales_of
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.inputs.lengths import NAN_BYTE
from glowbridge.verify.inputs.ranges import producer_before_rearranging
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Check, FailedCall, OutputResult

_Key = tuple[str, bool]  # An output's name, and whether it is compared before its softmax.


class Mismatch(Exception):
    """The bundle's result differs from the reference's. The message says how."""

    def __init__(self, message: str, call: FailedCall | None = None) -> None:
        super().__init__(message)
        self.call = call  # Its `arrays` are empty until `Comparator.failure` fills them in.


@dataclass
class _OutputStats:
    compared: int = 0
    loosened: int = 0
    error: float = 0.0
    is_proved: bool = False
    empty: int = 0


class Comparator:
    """Compares the calls of one check, and accumulates their statistics into a `Check`."""

    def __init__(self, name: str, reference: Reference, network: Network) -> None:
        self._name = name
        self._reference = reference
        self._softmaxes = {v.name for v in network.model.graph.outputs if _is_softmax(v)}
        self._caches = {state.output for state in network.states if state.cache}
        self._states = {state.output for state in network.states}
        self._stats = defaultdict[_Key, _OutputStats](_OutputStats)
        self._histories = defaultdict[str, ScaleHistory](ScaleHistory)
        # A model whose inputs are all empty has only one result, so even an infinite one is
        # conclusive.
        self._has_one_result = all(0 in shape_of(v) for v in network.model.graph.inputs)
        # These outputs have room for elements, so a call that leaves one empty proves nothing.
        self._nonempty = {v.name for v in network.model.graph.outputs if 0 not in shape_of(v)}
        self._open = {v.name for v in network.model.graph.outputs if is_open(v)}
        # Like any other inner tensor, these are checked through the results that follow from them.
        self._inner = network.handed_on
        self._passed_stats = _copied({})  # Up to the last good call.
        self._refusal: str | None = None
        self.calls = 0

    def skip(self, refusal: Exception) -> None:
        """Record that the reference rejected a sample."""
        self._refusal = self._refusal or str(refusal)

    def retract(self, reason: str) -> None:
        """Forget the statistics of a failed call, whose result turned out to mean nothing."""
        self._stats = _copied(self._passed_stats)
        self._refusal = self._refusal or reason

    def add(
        self, actual: Arrays, expected: Arrays, measure: Callable[[], Trials], zeros: bool = False
    ) -> set[str]:
        """Compare one call, or raise `Mismatch`. Return the outputs that needed a wider tolerance.

        `measure` is called only if the rounding noise is needed. `zeros` marks a call on all-zero
        inputs, which can fail but is not enough to prove the bundle right.
        """
        self.calls += 1
        measure = cache(measure)
        loosened = set()
        for name, wanted in expected.items():
            if name in self._inner:
                continue
            if name not in actual:
                raise Mismatch(f"the bundle has no output {name!r}")
            if _layout(actual[name]) != _layout(wanted):
                message = f"output {name!r} is {_layout(actual[name])}, not {_layout(wanted)}"
                is_length = actual[name].dtype == wanted.dtype and name in self._open
                raise Mismatch(message, FailedCall({}, name) if is_length else None)
            if not wanted.size and name in self._nonempty:
                self._stats[name, False].empty += 1
                continue
            for logits in (False, True) if name in self._softmaxes else (False,):
                stats = self._stats[name, logits]
                before = stats.compared
                if self._add_output(name, logits, actual[name], wanted, measure):
                    loosened.add(name)
                stats.is_proved |= stats.compared > before and not zeros
        self._passed_stats = _copied(self._stats)
        return loosened

    def add_explained(self, actual: Arrays, expected: Arrays) -> None:
        """Record a call whose differences the caller has shown to be rounding noise."""
        self.calls += 1
        for name, wanted in expected.items():
            stats = self._stats[name, False]
            stats.compared, stats.loosened = stats.compared + 1, stats.loosened + 1
            stats.error = max(stats.error, tolerance.relative_error(actual[name], wanted))
            stats.is_proved = True
        self._passed_stats = _copied(self._stats)

    def result(self, failure: str | None = None, failed_call: FailedCall | None = None) -> Check:
        return Check(
            name=self._name,
            reference=self._reference.description,
            calls=self.calls,
            outputs=tuple(
                OutputResult(
                    name=name, before_softmax=logits, is_state=name in self._states, **vars(stats)
                )
                for (name, logits), stats in self._stats.items()
            ),
            refusal=self._refusal,
            failure=failure,
            failed_call=failed_call,
        )

    def failure(self, error: Exception, where: str, arrays: Arrays, fill: int = NAN_BYTE) -> Check:
        """The result of a check that ended with `error` on the call whose inputs were `arrays`."""
        call = error.call if isinstance(error, Mismatch) else None
        return self.result(f"{error} ({where})", call and replace(call, arrays=arrays, fill=fill))

    def _add_output(
        self, name: str, logits: bool, actual: Array, wanted: Array, measure: Callable[[], Trials]
    ) -> bool:
        """Compare one output, or its logits, and return whether it needed a wider tolerance."""
        view: Callable[[Array], Array] = tolerance.before_softmax if logits else np.asarray
        entries = _differing_entries(actual, wanted) if name in self._caches else None
        if entries is not None:
            view = partial(np.take, indices=entries, axis=0)
        actual, wanted = view(actual), view(wanted)
        stats = self._stats[name, logits]
        gap = tolerance.distance(actual, wanted)
        exact = name in self._reference.exact
        scales = self._scales(name, logits, wanted)
        allowed = tolerance.default_tolerance(wanted, scales)
        allowed = replace(allowed, limit=0) if exact else allowed
        allowed = replace(allowed, is_conclusive=allowed.is_conclusive or self._has_one_result)
        loosened = not exact and bool(allowed.exceeded_by(gap).any())
        if loosened:
            trials = None if tolerance.has_overflowed(wanted) else measure()
            if trials is None:
                return True
            pairs = ((view(one[name]), view(other[name])) for one, other in trials if name in one)
            # Stop at the first tolerance that is wide enough, since more trials could only widen
            # it.
            for allowed in tolerance.noise_tolerances(wanted, pairs, scales):
                if not allowed.exceeded_by(gap).any():
                    break

        wrong = allowed.exceeded_by(gap)
        if allowed.is_conclusive or wrong.any():
            differs = gap > 0
            gaps, values = gap[differs], np.abs(wanted[differs].astype(np.float64))
            if gaps.size:
                errors = gaps / np.fmax(tolerance.largest_unmasked(wanted), np.nan_to_num(values))
                stats.error = max(stats.error, largest_finite(errors))
        if wrong.any():
            what = f"output {name!r}" + (" before its softmax" if logits else "")
            how = _worst(actual, wanted, np.where(wrong, gap, 0), allowed, entries)
            raise Mismatch(f"{what} {how}", FailedCall({}, name, logits))
        stats.compared += allowed.is_conclusive
        stats.loosened += allowed.is_conclusive and loosened
        return loosened

    def _scales(self, name: str, logits: bool, wanted: Array) -> Array:
        if logits:
            return tolerance.scales_before_softmax(wanted)
        if name in self._softmaxes or wanted.dtype.kind != "f":
            # Small probabilities are compared by their logarithms, and integers must be equal.
            return np.full(wanted.shape, largest_finite(wanted))
        if name in self._caches:  # Each call has other entries, so they have no history.
            return scales_of(wanted)
        return scales_of(wanted, self._histories[name].bound_after(wanted))


def _differing_entries(actual: Array, wanted: Array) -> Array:
    """The indices of a cache's entries that differ, or else of its first. Most are exact copies."""
    differs = (actual != wanted).reshape(len(actual), -1).any(axis=1)
    return np.flatnonzero(differs) if differs.any() else np.zeros(1, np.intp)


def _copied(stats: Mapping[_Key, _OutputStats]) -> defaultdict[_Key, _OutputStats]:
    return defaultdict(_OutputStats, {key: replace(each) for key, each in stats.items()})


def _worst(
    actual: Array, wanted: Array, gap: Array, allowed: tolerance.Tolerance, entries: Array | None
) -> str:
    """Describe the largest gap. `entries` are the indices of the rows, if they are of a cache."""
    place = np.unravel_index(np.argmax(gap), gap.shape)
    index = place if entries is None else (entries[place[0]], *place[1:])
    limit = np.broadcast_to(allowed.limit, gap.shape)[place]
    return (
        f"differs in {np.count_nonzero(gap)} of {gap.size} values; at {[*map(int, index)]} the "
        f"bundle gives {actual[place]:.7g} and the reference {wanted[place]:.7g}, "
        f"where {limit:.2g} is allowed"
    )


def _layout(array: Array) -> str:
    return f"{array.dtype} {format_shape(array.shape)}"


def _is_softmax(value: ir.Value) -> bool:
    node = producer_before_rearranging(value)
    return node is not None and node.op_type == "Softmax" and value.dtype == ir.DataType.FLOAT

"""The integer reference of LSTM, GRU and RNN layers, and the check of that reference.

Such a layer rounds its state in every time step, where no integers can be injected, and a
recurrence may amplify those roundings. So the float operator is run on each time step alone, from
the state that the integer layer had there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.integer_layers import (
    GATE_BITS,
    SUM_BITS,
    TANH_STEP_BITS,
    TANH_TABLE,
    FixedPointMultiplier,
    QuantizedRecurrence,
    parameters_of,
)
from glowbridge.graph.network import constant_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.graph.recurrence import Recurrence
from glowbridge.graph.schemas import BASE_OPSET
from glowbridge.graph.values import constant, dtype_of, name_of, required
from glowbridge.verify.quantized.arithmetic import rounded, scaled

_LOWEST, _HIGHEST = -(2**15), 2**15 - 1
_GATE_ERROR = 2.0**-13  # A bound on the error of a gate, from its sums and from the table.


class IntegerRecurrence:
    """Runs an integer layer on its operands, which are in ONNX's order."""

    def __init__(self, node: ir.Node, operands: Sequence[Array | None]) -> None:
        record = parameters_of(node)
        assert isinstance(record, QuantizedRecurrence)
        self.layer, self.record = Recurrence.of(node), record
        x, input_weights, state_weights, _, lengths, *starts = operands
        assert x is not None and input_weights is not None and state_weights is not None
        self._weights = input_weights, state_weights
        x = self.time_first(x).astype(np.int64) - record.input.zero_point
        self._lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
        if not ((self._lengths >= 0) & (self._lengths <= len(x))).all():
            raise RunError("the length of a sequence is out of range")
        self.is_active = (np.arange(len(x))[:, None] < self._lengths)[..., None]
        # These have the axes (direction, part of the state, time, batch, hidden).
        start = np.stack([self.time_first(np.asarray(s)) for s in starts], 1).astype(np.int64)
        self.before = np.repeat(start[:, :, None], len(x), 2)
        self.after, self._finals = self.before.copy(), start
        for index, direction in enumerate(self.layer.directions):
            state, from_input = start[index], self._product(index, 0, x)
            for time in reversed(range(len(x))) if direction.reverse else range(len(x)):
                self.before[index, :, time] = state
                new = np.clip(self._step(index, from_input[time], *state), _LOWEST, _HIGHEST)
                self.after[index, :, time] = state = np.where(self.is_active[time], new, state)
            self._finals[index] = state

    def time_first(self, array: Array) -> Array:
        """Convert an input or a state between the layer's layout and ONNX's default one."""
        return array.swapaxes(0, 1) if self.layer.batch_first else array

    def results(self) -> list[Array]:
        y = (self.after[:, 0] * self.is_active).swapaxes(0, 1)
        finals = (self._finals * (self._lengths > 0)[:, None]).swapaxes(0, 1)
        y = y.transpose(2, 0, 1, 3) if self.layer.batch_first else y
        return [part.astype(np.int16) for part in (y, *map(self.time_first, finals))]

    def _product(self, index: int, side: int, x: Array) -> Array:
        """The scaled sums with their bias, with a last but one axis for the gates."""
        sums = (x.astype(np.float64) @ self._weights[side][index].T).astype(np.int64)
        factor = FixedPointMultiplier(*(part[index] for part in astuple(self.record.factors[side])))
        biased: Array = scaled(sums, factor) + self.record.bias[index, side]
        return biased.reshape(*x.shape[:-1], self.layer.gates, -1)

    def _step(self, index: int, from_input: Array, h: Array, *cell: Array) -> list[Array]:
        from_state, bits = self._product(index, 1, h), self.record.state_bits
        sums = (from_input + from_state).swapaxes(0, 1)

        def candidate(total: Array) -> Array:
            if self.layer.directions[index].is_bounded:
                return _rescaled(_tanh(total), GATE_BITS, bits[0])
            return _rescaled(np.maximum(total, 0), SUM_BITS, bits[0])

        if self.layer.kind == "RNN":
            return [candidate(sums[0])]
        if self.layer.kind == "LSTM":
            input_gate, output_gate, forget_gate = _sigmoid(sums[:3])
            c = forget_gate * cell[0] + (input_gate * _tanh(sums[3]) >> GATE_BITS - bits[1])
            squashed = _tanh(c >> GATE_BITS + bits[1] - SUM_BITS)
            return [
                _rescaled(output_gate * squashed, 2 * GATE_BITS, bits[0]),
                rounded(c, GATE_BITS),
            ]
        update, reset = _sigmoid(sums[:2])
        if self.layer.linear_before_reset:
            recurrent = rounded(reset * from_state[:, 2], GATE_BITS)
        else:
            recurrent = self._product(index, 1, rounded(reset * h, GATE_BITS))[:, 2]
        new = candidate(from_input[:, 2] + recurrent)
        return [new + rounded(update * (h - new), GATE_BITS)]


def _rescaled(x: Array, bits: int, fewer: int) -> Array:
    return x if bits == fewer else rounded(x, bits - fewer)


def _from_table(x: Array, spacing: int) -> Array:
    """Interpolate in the table, whose entries are `spacing` apart. The result is times that."""
    last = (len(TANH_TABLE) - 1) * spacing
    index, rest = np.divmod(np.clip(x + last // 2, 0, last - 1), spacing)
    return np.asarray(TANH_TABLE[index] * (spacing - rest) + TANH_TABLE[index + 1] * rest)


def _tanh(x: Array) -> Array:
    bits = SUM_BITS - TANH_STEP_BITS
    return rounded(_from_table(x, 2**bits), bits)


def _sigmoid(x: Array) -> Array:
    bits = SUM_BITS - TANH_STEP_BITS + 1
    return rounded(_from_table(x, 2**bits) + 2 ** (GATE_BITS + bits), bits + 1)


class RecurrentCheck:
    """Compares the integer layer `fused` with the float layer `node` that it stands for."""

    def __init__(self, node: ir.Node, fused: ir.Node) -> None:
        self._node, self._fused = node, fused
        quantizers = ((at, n) for at, value in enumerate(node.outputs) for n in value.consumers())
        self.outputs = {name_of(quantize.outputs[0]): at for at, quantize in quantizers}

    def comparisons(
        self, ours: Arrays, tensors: Arrays
    ) -> Iterator[tuple[str, Array, Array, float]]:
        """Yield a tensor's name, two arrays of levels, and how far apart they may be.

        `tensors` has the real operands of the float layer.
        """
        real = [tensors.get(name_of(x), constant_of(x)) if x else None for x in self._node.inputs]
        run = IntegerRecurrence(self._fused, self._integers(real))
        results = run.results()
        for name, at in self.outputs.items():
            yield name, ours[name], results[at], 0
        scales = np.ldexp(1.0, -np.array(run.record.state_bits))
        for index in range(len(run.layer.directions)) if run.is_active.any() else ():
            before = run.before[index] * scales[:, None, None, None]
            theirs, error = self._single_steps(run, real, index, before), self._error(run, real)
            for actual, expected, scale in zip(run.after[index], theirs, scales, strict=True):
                levels = np.clip(expected.reshape(actual.shape) / scale, _LOWEST, _HIGHEST)
                levels = np.where(run.is_active, levels, actual)
                yield next(iter(self.outputs)), actual, levels, 1 + error / scale

    def _integers(self, real: Sequence[Array | None]) -> list[Array | None]:
        record = parameters_of(self._fused)
        assert isinstance(record, QuantizedRecurrence)
        x, *weights = map(required, self._fused.inputs[:3])
        states = zip(real[5:], record.state_bits, strict=False)
        return [
            record.input.quantize(np.asarray(real[0]), dtype_of(x)),
            *map(constant_of, weights),
            *real[3:5],
            *(np.ldexp(np.asarray(state), bits) for state, bits in states),
        ]

    def _single_steps(
        self, run: IntegerRecurrence, real: Sequence[Array | None], index: int, before: Array
    ) -> list[Array]:
        """Run one direction in float, with each time step as a batch entry of its own."""
        x, hidden = run.time_first(np.asarray(real[0])), before.shape[-1]
        weights = [None if array is None else array[index : index + 1] for array in real[1:4]]
        states = [part.reshape(1, -1, hidden).astype(np.float32) for part in before]
        operands = [x.reshape(1, -1, x.shape[-1]), *weights, None, *states]
        attributes = {
            "hidden_size": hidden,
            "activations": [a.name for a in run.layer.directions[index].activations],
            "linear_before_reset": 1 if run.layer.linear_before_reset else None,
        }
        values = [None if array is None else constant(array) for array in operands]
        count = 1 + len(states)
        step = ir.node(run.layer.kind, values, attributes, num_outputs=count, version=BASE_OPSET)
        if (results := evaluate(step, operands)) is None:
            raise RunError(f"ONNX Runtime can't run one step of {self._node.name!r}")
        return results[1:]

    def _error(self, run: IntegerRecurrence, real: Sequence[Array | None]) -> float:
        """Bound a step's real error: a gate's own, times the largest value that it can multiply."""
        x, input_weights, state_weights = (np.abs(np.asarray(array)) for array in real[:3])
        h_range, *c_range = (2.0 ** (15 - bits) for bits in run.record.state_bits)
        from_state = h_range * (1 + state_weights.sum(-1).max())
        from_input = x.max() * input_weights.sum(-1).max()
        if all(direction.is_bounded for direction in run.layer.directions):
            from_input /= 256  # Only the float layer's own rounding grows with it.
        bias = 0 if real[3] is None else 2 * np.abs(real[3]).max()
        return float(_GATE_ERROR * (4 + from_state + from_input + sum(c_range) + bias))

"""One time step of an RNN, LSTM or GRU, built from plain operators for `unrolling.py`."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.network import static_shape
from glowbridge.graph.recurrence import Recurrence
from glowbridge.graph.values import constant, dtype_of


class Cell(ABC):
    """One direction of a layer. It prepares its weights once, for all the time steps to share."""

    state_count: ClassVar[int] = 1

    def __init__(self, builder: Builder, layer: Recurrence, direction: int) -> None:
        self.hidden = static_shape(layer.state_weights)[-1]
        self._builder, self._op, self._layer = builder, builder.op, layer
        self._direction = direction
        self._scalars: dict[float, ir.Value] = {}
        self._state_weights = self._op("Transpose", self._for_direction(layer.state_weights))
        # ONNX has one bias for the input and one for the hidden state.
        self._biases = [] if layer.bias is None else self._parts(self._for_direction(layer.bias), 2)
        self._prepare()

    def project(self, rows: ir.Value) -> ir.Value:
        """Returns the part of the gates that comes from the inputs and the biases."""
        weights = self._op("Transpose", self._for_direction(self._layer.input_weights))
        product = self._op("MatMul", rows, weights)
        return self._op("Add", product, self._op("Add", *self._biases)) if self._biases else product

    @abstractmethod
    def forward(self, projection: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        """Returns the state after one time step, with `h` first."""

    def _prepare(self) -> None:  # noqa: B027
        """Splits off the weights that only this kind of cell has."""

    def _for_direction(self, stacked: ir.Value) -> ir.Value:
        return self._op("Gather", stacked, constant(self._direction, np.int64))

    def _parts(self, value: ir.Value, count: int) -> list[ir.Value]:
        *others, size = static_shape(value)
        return self._builder.split(value, len(others), [size // count] * count)

    def _scalar(self, number: float) -> ir.Value:
        if number not in self._scalars:
            self._scalars[number] = constant(number, dtype_of(self._layer.x))
        return self._scalars[number]

    def _accumulate(self, total: ir.Value, h: ir.Value, weights: ir.Value) -> ir.Value:
        return self._op("Add", total, self._op("MatMul", h, weights))

    def _gate(self, which: int, x: ir.Value) -> ir.Value:
        """Applies the layer's `clip`, and then activation number `which`."""
        if (limit := self._layer.clip) is not None:
            x = self._op("Clip", x, self._scalar(-limit), self._scalar(limit))
        return self._activate(which, x)

    def _activate(self, which: int, x: ir.Value) -> ir.Value:
        activation = self._layer.directions[self._direction].activations[which]
        op, number, parameters = self._op, self._scalar, activation.parameters
        match activation.name:
            case "Affine":
                scaled = op("Mul", x, number(parameters["alpha"]))
                return op("Add", scaled, number(parameters["beta"]))
            case "ScaledTanh":
                squashed = op("Tanh", op("Mul", x, number(parameters["beta"])))
                return op("Mul", squashed, number(parameters["alpha"]))
            case "ThresholdedRelu":
                return op("Where", op("Greater", x, number(parameters["alpha"])), x, number(0))
            case "Softsign":
                return op("Div", x, op("Add", op("Abs", x), number(1)))
        return op(activation.name, x, **parameters)


class _RnnCell(Cell):
    def forward(self, projection: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        return [self._gate(0, self._accumulate(projection, state[0], self._state_weights))]


class _LstmCell(Cell):
    state_count = 2

    def _prepare(self) -> None:
        stacked = self._layer.peepholes
        self._peepholes = [] if stacked is None else self._parts(self._for_direction(stacked), 3)

    def forward(self, projection: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        op, (h, c) = self._op, state
        sums = self._parts(self._accumulate(projection, h, self._state_weights), 4)

        def gate(index: int, cell: ir.Value) -> ir.Value:
            if not self._peepholes:
                return self._gate(0, sums[index])
            return self._gate(0, op("Add", sums[index], op("Mul", self._peepholes[index], cell)))

        input_gate = gate(0, c)
        forget_gate = (
            op("Sub", self._scalar(1), input_gate) if self._layer.input_forget else gate(2, c)
        )
        c = op("Add", op("Mul", forget_gate, c), op("Mul", input_gate, self._gate(1, sums[3])))
        # As in ONNX Runtime, `clip` bounds the gates and not the cell.
        return [op("Mul", gate(1, c), self._activate(2, c)), c]


class _GruCell(Cell):
    def _prepare(self) -> None:
        self._candidate_bias = None
        self._gate_weights, self._candidate_weights = self._split_candidate(self._state_weights)
        if self._biases and self._layer.linear_before_reset:
            # The reset gate scales this part of the bias, so it can't join the projection.
            gate_bias, self._candidate_bias = self._split_candidate(self._biases[1])
            zeros = constant(np.zeros(self.hidden, dtype_of(gate_bias)))
            self._biases[1] = self._builder.concat([gate_bias, zeros], axis=0)

    def _split_candidate(self, value: ir.Value) -> list[ir.Value]:
        """Splits the last axis into the columns of the two gates and those of the candidate."""
        last = len(static_shape(value)) - 1
        return self._builder.split(value, last, [2 * self.hidden, self.hidden])

    def forward(self, projection: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        op, [h] = self._op, state
        gates, total = self._split_candidate(projection)
        sums = self._accumulate(gates, h, self._gate_weights)
        update, reset = self._parts(self._gate(0, sums), 2)
        if self._layer.linear_before_reset:
            recurrent = op("MatMul", h, self._candidate_weights)
            if self._candidate_bias is not None:
                recurrent = op("Add", recurrent, self._candidate_bias)
            total = op("Add", total, op("Mul", reset, recurrent))
        else:
            total = self._accumulate(total, op("Mul", reset, h), self._candidate_weights)
        candidate = op("Mul", op("Sub", self._scalar(1), update), self._gate(1, total))
        return [op("Add", candidate, op("Mul", update, h))]


CELLS: dict[str, type[Cell]] = {"RNN": _RnnCell, "LSTM": _LstmCell, "GRU": _GruCell}

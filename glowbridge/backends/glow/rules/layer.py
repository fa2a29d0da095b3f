"""Defines the `Layer` that a Glow rule is given, and the table that `@rule` fills."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glowbridge.backends.glow.tensor import INT, Tensor, computed_type
from glowbridge.bundle.compiled import IndexCheck, Status
from glowbridge.core.arrays import Array
from glowbridge.graph.builder import Builder
from glowbridge.graph.network import constant_of, lowest_index, static_shape
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, dtype_of, name_of, operand, required, source_before


@dataclass(frozen=True)
class Guard:
    """A run-time check of indices or divisors. `failed` is true for each bad element."""

    layer: str
    failed: Tensor
    check: IndexCheck | None = None  # It is None for a divisor.

    @property
    def status(self) -> Status:
        return Status.INDEX_OUT_OF_RANGE if self.check else Status.DIVISION_BY_ZERO


def unsupported(what: str) -> Refusal:
    return Refusal(f"Glow can't express {what}", "Change the layer, or use --backend builtin")


def read(builder: Builder, values: Mapping[ir.Value, ir.Value], original: ir.Value) -> Tensor:
    """Returns the lowered graph's tensor for a value of the network, with constants narrowed."""
    dtype = computed_type(dtype_of(original))
    value = values[original]
    content = constant_of(value)
    if content is not None and content.dtype != dtype:
        if (content.astype(INT) != content).any():
            raise unsupported("integers past 32 bits")
        value = constant(content, dtype)
    return Tensor(builder, value)


@dataclass(frozen=True)
class Layer:
    """A node of the network, with its inputs as tensors of the lowered graph."""

    node: ir.Node
    builder: Builder
    values: Mapping[ir.Value, ir.Value]  # Maps the network's values to the lowered graph's.
    guards: list[Guard]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first output."""
        return static_shape(self.node.outputs[0])

    @property
    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.node.inputs))]

    def input(self, index: int) -> Tensor:
        return read(self.builder, self.values, required(self.node.inputs[index]))

    def optional(self, index: int) -> Tensor | None:
        return None if operand(self.node, index) is None else self.input(index)

    def constant_input(self, index: int, role: str) -> Array | None:
        """Returns the contents of an input that must be constant, or None if it is absent."""
        value = operand(self.node, index)
        content = None if value is None else constant_of(self.values[value])
        if value is not None and content is None:
            raise computed_at_run_time(role)
        return content

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % self.input(0).rank

    def checked_indices(self, indices: Tensor, length: int) -> Tensor:
        """Returns non-negative indices into `length` rows.

        An index that is out of range fails a guard, and reads row 0.
        """
        lowest = lowest_index(self.node, length)
        if (known := indices.content) is not None:
            if known.min() < lowest or known.max() >= length:
                raise Refusal(f"an index lies outside its {length} rows", "Correct the model")
            return indices.as_tensor(np.mod(known, length))
        failed = (indices < lowest) | (indices > length - 1)
        check = IndexCheck(name_of(self.node), lowest, length - 1, _input_behind(indices))
        self.guards.append(Guard(check.layer, failed, check))
        return (indices + (indices < 0).cast(INT) * length) * (~failed).cast(INT)

    def divisor(self) -> Tensor:
        """Returns the second input, guarded against integer zeros. Refuses a constant zero."""
        divisor = self.input(1)
        if divisor.dtype == INT and divisor.content is None:
            self.guards.append(Guard(name_of(self.node), divisor.equals(0)))
        elif divisor.dtype == INT and not np.all(divisor.content):
            raise Refusal("it divides integers by zero", "Correct the model")
        return divisor


def computed_at_run_time(role: str) -> Refusal:
    return Refusal(f"Glow needs its {role} to be constant", "Fix the input behind it with --const")


def _input_behind(indices: Tensor) -> str | None:
    """Returns the name of the graph input that the indices are a cast or a reshape of, if any."""
    value = source_before(indices.value, ("Cast", "Reshape"))
    return value.name if value.is_graph_input() else None


Rule = Callable[[Layer], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Registers a rule. Its results need only the right elements in order, as they are reshaped."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register

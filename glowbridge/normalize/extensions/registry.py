"""The table of decompositions for non-standard operators, and the `Call` that each one is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from glowbridge.graph.builder import Builder
from glowbridge.graph.schemas import Refusal, find_schema
from glowbridge.graph.values import constant, dtype_of
from glowbridge.normalize.sequences import AnyValues

_T = TypeVar("_T")
# This builds an ONNX function on the given operands, and returns its one output.
Inline = Callable[[ir.Function, AnyValues], ir.Value]


@dataclass(frozen=True)
class Call:
    """A non-standard node whose inputs have shapes. With no schema, each accessor checks it."""

    builder: Builder
    node: ir.Node
    operands: AnyValues
    inline: Inline

    def op(self, op_type: str, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.builder.op(op_type, *operands, **attributes)

    def optional(self, index: int) -> ir.Value | None:
        item = self.operands[index] if index < len(self.operands) else None
        if isinstance(item, list):
            raise Refusal(f"its operand number {index} is not a tensor")
        return item

    def input(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            raise Refusal(f"it lacks its operand number {index}")
        return value

    def attribute(self, name: str, default: _T) -> _T:
        """Returns an attribute, which must have the type of `default`. A list becomes a tuple."""
        if (found := self.node.attributes.get(name)) is None:
            return default
        value = tuple(found.value) if isinstance(found.value, list) else found.value
        if not isinstance(value, type(default)):
            raise Refusal(f"its attribute {name} is of the wrong type")
        return value

    def attributes(self, *names: str) -> dict[str, Any]:
        """Returns those of the named attributes that the node has."""
        return {name: found for name, found in self.node.attributes.items() if name in names}

    def scalar(self, content: ArrayLike, like: ir.Value) -> ir.Value:
        """Makes a constant with the element type of `like`."""
        with np.errstate(over="ignore"):
            return constant(content, dtype_of(like))

    def plus(self, value: ir.Value, index: int) -> ir.Value:
        """Adds the optional input `index` to `value`."""
        addend = self.optional(index)
        return value if addend is None else self.op("Add", value, addend)


def unsupported(what: str) -> Refusal:
    return Refusal(
        f"it is not supported with {what}", "Export the model with standard operators in its place"
    )


# A decomposition returns a value for each output, or None for one that only training uses.
_Decomposition = Callable[[Call], Sequence[ir.Value | None]]
_DECOMPOSITIONS: dict[tuple[str, str], _Decomposition] = {}


def decomposition(domain: str, *operators: str) -> Callable[[_Decomposition], _Decomposition]:
    """Registers the decorated function as the decomposition of these operators."""

    def register(definition: _Decomposition) -> _Decomposition:
        _DECOMPOSITIONS.update({(domain, operator): definition for operator in operators})
        return definition

    return register


def is_extension(node: ir.Node) -> bool:
    """Returns whether the node has a decomposition here, and isn't standard in its opset.

    ONNX Runtime put a few of its operators into the default domain before ONNX defined them.
    """
    is_standard = not node.domain and find_schema(node.op_type, node.version or 0) is not None
    return (node.domain, node.op_type) in _DECOMPOSITIONS and not is_standard


def decompose(
    builder: Builder, node: ir.Node, operands: AnyValues, inline: Inline
) -> Sequence[ir.Value | None]:
    """Builds the node from standard operators, and returns the values that replace its outputs."""
    results = _DECOMPOSITIONS[node.domain, node.op_type](Call(builder, node, operands, inline))
    for index, output in enumerate(node.outputs):
        if output.name and (index >= len(results) or results[index] is None):
            raise unsupported(f"its output number {index}")
    return results

"""The interface for lowering rules: `Layer`, which a rule is given, and the `@rule` decorator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import onnx_ir as ir

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, unsupported_length
from glowbridge.backends.builtin.ir.expressions import Expr
from glowbridge.backends.builtin.ir.views import DType, Shape, View, compute_type, is_static
from glowbridge.core.arrays import Array
from glowbridge.graph import custom_ops
from glowbridge.graph.network import shape_of, sizes_of
from glowbridge.graph.values import dtype_of, operand, required

_T = TypeVar("_T")
_MAX_TABLE_LENGTH = 1 << 24


@dataclass(frozen=True)
class Layer:
    """A node being lowered. Its inputs are views in ONNX's axis order, with any strides."""

    node: ir.Node
    build: Builder
    view_of: Callable[[ir.Value], View]
    inline: Callable[[ir.Graph, Sequence[View]], list[View]]  # lowers a subgraph on these inputs

    @property
    def operator(self) -> str:
        """The name that rules are registered by: `Name`, or `domain.Name` in another domain."""
        if custom_ops.is_custom(self.node):  # One rule serves them all.
            return custom_ops.DOMAIN
        return f"{self.node.domain}.{self.node.op_type}".removeprefix(".")

    @property
    def inputs(self) -> list[View]:
        return [self.view_of(value) for value in self.node.inputs if value is not None]

    def optional_input(self, index: int) -> View | None:
        """Return an input, or None if the node leaves it out."""
        value = operand(self.node, index)
        return None if value is None else self.view_of(value)

    def input(self, index: int) -> View:
        view = self.optional_input(index)
        if view is None:
            raise UnsupportedError(f"it lacks its input number {index}", "Export the model again")
        return view

    def float_input(self, index: int) -> View:
        """Return an input, and refuse the layer unless it has a floating-point type."""
        view = self.input(index)
        if view.dtype.kind != "f":
            raise UnsupportedError(f"it is supported on floats, not {view.dtype}", "Cast its input")
        return view

    def constant(self, index: int) -> Array | None:
        """Return the value of an optional input, which must be known at compile time."""
        view = self.optional_input(index)
        if view is not None and not view.is_constant:
            name = cast(ir.Value, self.node.inputs[index]).name
            raise UnsupportedError(
                f"its input {name!r} is only known at run time",
                "Make it a constant, with --const if it comes from an input of the model",
            )
        return None if view is None else view.array()

    def integers(self, index: int, default: Sequence[int] = ()) -> list[int]:
        """Return a constant input as a flat list, or `default` if it is left out."""
        array = self.constant(index)
        return list(default) if array is None else [int(x) for x in array.reshape(-1)]

    def sizes(self, index: int, default: Sequence[int] = ()) -> list[int]:
        """Like `integers`, but an element may also be an extent that follows from the lengths."""
        value = operand(self.node, index)
        found = None if value is None else sizes_of(value)
        return self.integers(index, default) if found is None else list(found)

    def require_static(self, *sizes: int, what: str) -> None:
        """Refuse the layer if one of `sizes`, which are its `what`, is only known at run time."""
        if not is_static(*sizes):
            raise unsupported_length(sizes, f"its {what} can't depend on {{}}")

    def attribute(self, name: str, default: _T) -> _T:
        found = self.node.attributes.get(name)
        return default if found is None else cast(_T, found.value)

    def axis(self, default: int) -> int:
        """Return the `axis` attribute as a non-negative axis of the first input."""
        return self.attribute("axis", default) % self.input(0).rank

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """Return an attribute that must be one of `choices`. The first is the default."""
        chosen = self.attribute(name, choices[0])
        if chosen not in choices:
            raise invalid_layer(f"its {name} is {chosen!r}, not one of {', '.join(choices)}")
        return chosen

    def is_used(self, index: int) -> bool:
        """Return whether anything reads this output."""
        return any(y.uses() or y.is_graph_output() for y in self.node.outputs[index : index + 1])

    @property
    def shape(self) -> Shape:
        """The shape of the first output."""
        return shape_of(self.node.outputs[0])

    def table_length(self, axis: int) -> int:
        """Return the length of an output axis, refusing one too long for a table of indices."""
        if self.shape[axis] > _MAX_TABLE_LENGTH:
            cause = f"its output's axis {axis} is longer than the limit of {_MAX_TABLE_LENGTH:,}"
            raise UnsupportedError(cause, "Use smaller inputs")
        return self.shape[axis]

    @property
    def dtype(self) -> DType:
        """The compute type of the first output."""
        return compute_type(declared_type(self.node.outputs[0]))

    def map(self, expr: Expr) -> View:
        """Evaluate `expr` into a new buffer in the shape of the first output."""
        return self.build.map(expr, self.shape)


def declared_type(value: ir.Value | None) -> DType:
    """Return the value's type in the model. A float16 value's view is float32."""
    return dtype_of(required(value))


def invalid_layer(cause: str) -> UnsupportedError:
    """Return the error for operands that the operator forbids but shape inference allows."""
    return UnsupportedError(cause, "Check its attributes and the shapes of its inputs")


Rule = Callable[[Layer], View | Sequence[View | None]]
RULES: dict[str, Rule] = {}
TAKES_LENGTHS: set[str] = set()  # the operators whose rules are written for run-time lengths


def rule(*operators: str, lengths: bool = False) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for these operators.

    It returns a view for each output, or raises UnsupportedError. An operator outside ONNX's own
    domain is named `domain.Name`. Only a rule with `lengths` is given shapes that hold an `Extent`.
    """

    def register(function: Rule) -> Rule:
        assert RULES.keys().isdisjoint(operators), operators
        RULES.update(dict.fromkeys(operators, function))
        TAKES_LENGTHS.update(operators if lengths else ())
        return function

    return register

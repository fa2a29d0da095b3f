"""Follows the elements of small tensors that lengths alone decide, such as a Reshape's target.

An integer is an int or an `Extent`, a bool is an integer that is 0 or 1, and a float is a `_Real`.
A rule that gives up returns None, and the tensor then counts as data, which is always safe.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import (
    Length,
    expression_of,
    floor_of,
    is_less,
    lengths_in,
    lowest,
    maximum,
    minimum,
    select,
    tabulate,
)
from glowbridge.graph.network import SIZES, constant_of, is_open, shape_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.values import dtype_of, input_shape, integers_of, operand, required

MAX_ELEMENTS = 64  # Larger tensors are no shapes.
_ELEMENTS = "elements"  # This key in a value's `meta` holds an array of objects.
_MAX_DENOMINATOR = 1 << 16


@dataclass(frozen=True)
class _Real:
    """A float. It becomes a size again only if its rounding errors never change that size."""

    exact: sympy.Expr
    sources: tuple[int, ...]  # These are the sizes that it is computed from.
    rounded: Callable[[Sequence[Length]], Any]  # This tabulates what the model computes.


def elements_of(value: ir.Value | None) -> Array | None:
    """Returns a small tensor's elements as objects, if constants and lengths decide them."""
    if value is None or value.const_value is None:
        return None if value is None else value.meta.get(_ELEMENTS)
    if value.const_value.size > MAX_ELEMENTS:
        return None
    array = value.const_value.numpy()
    if array.dtype.kind in "iub":
        return _apply(int, array)
    return _apply(partial(_real_constant, array.dtype), array) if array.dtype.kind == "f" else None


def follows_from_lengths(value: ir.Value | None) -> bool:
    return value is not None and _ELEMENTS in value.meta


def follow_elements(node: ir.Node) -> list[Array] | None:
    """Records the elements of the node's outputs, and returns them if no length changes them."""
    found = _compute(node)
    if found is None:
        return None
    pairs = list(zip(found, node.outputs, strict=True))
    if all(type(element) is int for array in found for element in array.flat):
        return [array.astype(dtype_of(output)) for array, output in pairs]
    for array, output in pairs:
        output.meta[_ELEMENTS] = array
        if dtype_of(output).kind in "iu":
            output.meta[SIZES] = tuple(array.flat)
    return None


def _compute(node: ir.Node) -> list[Array] | None:
    if has_trait(node, Trait.READS_SHAPE):
        shape = input_shape(node)
        axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        return [np.array(shape[axes] if node.op_type == "Shape" else math.prod(shape), object)]
    if not any(map(follows_from_lengths, node.inputs)) or not all(map(_is_small, node.outputs)):
        return None
    given = [value for value in node.inputs if value is not None]
    operands = {value: array for value in given if (array := elements_of(value)) is not None}
    if not all(value in operands for value in given):
        return None
    arrays = [operands[value] for value in given]
    if moved := moved_positions(node):
        pool = np.concatenate([operands[value].ravel() for value in moved[0]])
        return [np.array(pool[positions], object) for positions in moved[1]]
    dtype, source = dtype_of(node.outputs[0]), dtype_of(required(node.inputs[0]))
    if node.op_type == "Cast":
        result = _apply(partial(_cast, dtype), *arrays)
    elif source.kind == "f":
        rule = partial(_real_operation, node.op_type)
        result = _apply(rule, *arrays) if node.op_type in _REAL_RULES else None
    elif node.op_type == "Clip" and operand(node, 1) is None:
        result = _apply(lambda *sizes: reduce(minimum, sizes), *arrays)
    elif node.op_type in _REDUCTIONS:
        result = _reduce(node, arrays[0])
    elif node.op_type == "Mod" and node.attributes.get_int("fmod"):
        result = _apply(partial(_remainder, _truncating_divide), *arrays)
    elif node.op_type in _INTEGER_RULES:
        result = _apply(_INTEGER_RULES[node.op_type], *arrays)
    else:
        return None
    return [result] if result is not None and _fits(result, dtype) else None


def moved_positions(node: ir.Node) -> tuple[list[ir.Value], list[Array]] | None:
    """For a node that only rearranges small tensors, tells where each output element comes from.

    Returns those tensors, and for each output the positions among all their elements in a row.
    """
    if node.op_type == "Concat":
        moved: Sequence[int] = range(len(node.inputs))
    elif node.op_type.startswith("Scatter") or node.op_type == "Where":
        is_copy = node.attributes.get_string("reduction", "none") == "none"
        moved = (1, 2) if node.op_type == "Where" else (0, 2) if is_copy else ()
    else:
        moved = (0,) if has_trait(node, Trait.MOVES) and node.op_type != "Pad" else ()
    sources = [required(node.inputs[index]) for index in moved]
    others = (x for index, x in enumerate(node.inputs) if x is not None and index not in moved)
    if not sources or any(x.const_value is None for x in others):
        return None
    if not all(map(_is_small, (*sources, *node.outputs))):
        return None
    operands, start = [constant_of(value) for value in node.inputs], 0
    for index, shape in zip(moved, map(shape_of, sources), strict=True):
        operands[index] = np.arange(start, start + math.prod(shape)).reshape(shape)
        start += math.prod(shape)
    positions = evaluate(node, operands)
    return None if positions is None else (sources, positions)


def _is_small(value: ir.Value) -> bool:
    return not is_open(value) and math.prod(shape_of(value)) <= MAX_ELEMENTS


def _apply(function: Callable[..., Any], *arrays: Array) -> Array | None:
    """Applies a function to each element, with broadcasting. It gives up if the function does."""
    result = np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
    return None if any(element is None for element in result.flat) else result


def _fits(elements: Array, dtype: np.dtype) -> bool:
    """Returns whether no integer overflows its type at any length."""
    if dtype.kind not in "iu":
        return True
    limits = np.iinfo(dtype)
    return all(limits.min <= lowest(size) and size <= limits.max for size in elements.flat)


def _reduce(node: ir.Node, elements: Array) -> Array | None:
    axes = integers_of(operand(node, 1))
    if elements.ndim > 1 or not elements.size or (operand(node, 1) is not None and not axes):
        return None
    if not axes and node.attributes.get_int("noop_with_empty_axes"):
        return elements
    total = reduce(_REDUCTIONS[node.op_type], elements.flat)
    return np.array(total, object).reshape(shape_of(node.outputs[0]))


def _floor_divide(a: int, b: int) -> int | None:
    return a // b if lowest(b) > 0 else -a // -b if b < 0 else _exact_quotient(a, b)


def _exact_quotient(a: int, b: int) -> int | None:
    """A divisor that can be 0 has to cancel out."""
    quotient = sympy.cancel(expression_of(a) / expression_of(b))
    return floor_of(quotient) if b != 0 and quotient.is_integer else None


def _truncating_divide(a: int, b: int) -> int | None:
    if b < 0:
        a, b = -a, -b
    if lowest(b) <= 0:
        return _exact_quotient(a, b)
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _remainder(divide: Callable[[int, int], int | None], a: int, b: int) -> int | None:
    quotient = divide(a, b)
    return None if quotient is None else a - quotient * b


def _differs(a: int, b: int) -> int:
    return is_less(a, b) + is_less(b, a)


def _power(base: int, exponent: int) -> int | None:
    return math.prod([base] * exponent) if exponent in range(5) and type(exponent) is int else None


_REDUCTIONS: dict[str, Callable[[int, int], int]] = {
    "ReduceSum": operator.add,
    "ReduceProd": operator.mul,
    "ReduceMin": minimum,
    "ReduceMax": maximum,
}
_INTEGER_RULES: dict[str, Callable[..., int | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _truncating_divide,
    "Mod": partial(_remainder, _floor_divide),
    "Pow": _power,
    "Abs": lambda a: maximum(a, -a),
    "Relu": lambda a: maximum(a, 0),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Clip": lambda a, least, *most: reduce(minimum, most, maximum(a, least)),
    "Equal": lambda a, b: 1 - _differs(a, b),
    "Less": is_less,
    "Greater": lambda a, b: is_less(b, a),
    "LessOrEqual": lambda a, b: 1 - is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - is_less(a, b),
    "Not": lambda a: 1 - a,
    "And": minimum,
    "Or": maximum,
    "Xor": _differs,
    "Where": lambda condition, a, b: select(condition, a, b) if isinstance(a, int) else None,
}
# Each operator on floats, in exact arithmetic and as the model computes it.
_REAL_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "Add": (operator.add, np.add),
    "Sub": (operator.sub, np.subtract),
    "Mul": (operator.mul, np.multiply),
    "Div": (operator.truediv, np.divide),
    "Neg": (operator.neg, np.negative),
    "Reciprocal": (lambda a: 1 / a, np.reciprocal),
    "Floor": (lambda a: expression_of(floor_of(a)), np.floor),
    "Ceil": (lambda a: -expression_of(floor_of(-a)), np.ceil),
    "Min": (sympy.Min, lambda *tables: reduce(np.minimum, tables)),
    "Max": (sympy.Max, lambda *tables: reduce(np.maximum, tables)),
}


def _real_constant(dtype: np.dtype, number: float) -> _Real | None:
    if not math.isfinite(number):
        return None
    exact = sympy.Rational(Fraction(number).limit_denominator(_MAX_DENOMINATOR))
    return _Real(exact, (), lambda _: dtype.type(number))


def _real_operation(name: str, *operands: _Real) -> _Real | None:
    exactly, rounding = _REAL_RULES[name]
    exact = exactly(*(real.exact for real in operands))
    sources = tuple(dict.fromkeys(size for real in operands for size in real.sources))
    if exact.has(sympy.zoo, sympy.nan):
        return None
    return _Real(exact, sources, lambda lengths: rounding(*(x.rounded(lengths) for x in operands)))


def _cast(dtype: np.dtype, element: int | _Real) -> int | _Real | None:
    if isinstance(element, int):
        if dtype.kind != "f":
            return {"b": _differs(element, 0), "i": element, "u": element}.get(dtype.kind)
        table = partial(tabulate, element)
        return _Real(expression_of(element), (element,), lambda at: np.asarray(table(at), dtype))
    if dtype.kind == "f":
        return _Real(element.exact, element.sources, lambda at: element.rounded(at).astype(dtype))
    if dtype.kind not in "iu":
        return None
    size = maximum(floor_of(element.exact), 0) - maximum(floor_of(-element.exact), 0)
    lengths = lengths_in(element.sources)
    tables = [tabulate(each, lengths) for each in (size, *element.sources)]
    if any(table is None for table in tables):
        return None
    with np.errstate(all="ignore"):
        return size if (np.trunc(element.rounded(lengths)) == tables[0]).all() else None


def whole_number(value: ir.Value) -> int | None:
    """Returns a tensor's one element, if lengths decide it and it is whole, even as a float."""
    elements = elements_of(value)
    if elements is None or elements.size != 1:
        return None
    [element] = elements.flat
    size = _cast(np.dtype(np.int64), element)
    is_whole = isinstance(element, int) or _is_whole(element)
    return size if isinstance(size, int) and is_whole else None


def _is_whole(real: _Real) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.all(real.rounded(lengths_in(real.sources)) % 1 == 0))

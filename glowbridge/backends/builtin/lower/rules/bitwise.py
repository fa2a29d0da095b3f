"""Lowering rules for the bitwise operators, BitShift and BitCast."""

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import UnsupportedError
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import Operation, load
from glowbridge.backends.builtin.ir.views import BOOL, View
from glowbridge.backends.builtin.lower.rules.layer import Layer, declared_type, rule

_BITWISE = {
    "BitwiseAnd": f.AND,
    "BitwiseOr": f.OR,
    "BitwiseXor": f.XOR,
    "BitwiseNot": Operation("Not", "~{}", integer_code="~gb::wrapping({})"),
}


@rule(*_BITWISE, lengths=True)
def _bitwise(layer: Layer) -> View:
    return layer.map(_BITWISE[layer.node.op_type](*map(load, layer.inputs)))


@rule("BitShift", lengths=True)
def _shift(layer: Layer) -> View:
    direction = layer.choice("direction", ("LEFT", "RIGHT")).lower()
    shift = Operation("Shift", f"gb::shift_{direction}({{}}, {{}})", cost=3)
    return layer.map(shift(*map(load, layer.inputs)))


@rule("BitCast", lengths=True)
def _bit_cast(layer: Layer) -> View:
    source, target = declared_type(layer.node.inputs[0]), declared_type(layer.node.outputs[0])
    if source == target:
        return layer.input(0)
    if target == BOOL:
        raise UnsupportedError("most bytes are no valid bool", "Use Cast in its place")
    reinterpret = Operation("BitCast", f"gb::bit_cast<{C_TYPES[target]}>({{}})", result=target)
    return layer.map(f.cast(reinterpret(f.cast(load(layer.input(0)), source)), layer.dtype))

"""Finds the work that feeds a state back into itself, and lets it flush subnormals to zero.

On silence such a state decays until it is subnormal, where rounding then keeps it for ever.
All other work sees subnormals as ONNX does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from glowbridge.backends.builtin.ir.expressions import DIVIDE, Apply, Expr, Literal, walk
from glowbridge.backends.builtin.ir.primitives import ControlFlow, Primitive, Recurrent, flatten
from glowbridge.backends.builtin.ir.views import Buffer, View
from glowbridge.graph.network import State

# These give the same for a subnormal as for zero, to within a subnormal. Log and Less don't.
_INSENSITIVE = {"Add", "Sub", "Mul", "Neg", "Abs", "Max", "Min", "Clip", "Tanh", "Sigmoid", "Erf"}

_Views = Callable[[Primitive], list[View]]


def flush_denormals(primitives: list[Primitive], states: Sequence[State]) -> None:
    fed_by = _reached(primitives, [s.input for s in states], _reads, _writes)
    feeding = _reached(primitives[::-1], [s.output for s in states], _writes, _reads)
    for primitive in primitives:
        on_a_loop = bool(fed_by[primitive] & feeding[primitive])
        primitive.flush_denormals = on_a_loop and _is_insensitive(primitive)
    for primitive in flatten(primitives):
        primitive.flush_denormals |= isinstance(primitive, Recurrent)


def _reads(primitive: Primitive) -> list[View]:
    return primitive.reads()


def _writes(primitive: Primitive) -> list[View]:
    return primitive.writes()


def _reached(
    primitives: Iterable[Primitive], ports: Sequence[str], sources: _Views, sinks: _Views
) -> dict[Primitive, int]:
    """For each primitive, a bit for each of the ports that lead to it."""
    bits: dict[str | None, int] = {name: 1 << i for i, name in enumerate(ports)}
    carried: defaultdict[Buffer, int] = defaultdict(int)
    found = {}
    for primitive in primitives:
        found[primitive] = 0
        for view in sources(primitive):
            found[primitive] |= carried[view.buffer] | bits.get(view.buffer.name, 0)
        for view in sinks(primitive):
            carried[view.buffer] |= found[primitive]
    return found


def _is_insensitive(primitive: Primitive) -> bool:
    expressions = [member for member in vars(primitive).values() if isinstance(member, Expr)]
    return not isinstance(primitive, ControlFlow) and all(
        node.operation.name in _INSENSITIVE
        or (node.operation is DIVIDE and isinstance(node.operands[1], Literal))
        for expr in expressions
        for node in walk(expr)
        if isinstance(node, Apply)
    )

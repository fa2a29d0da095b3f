"""The pass that lets the primitives in a state's feedback loop flush denormals to zero.

On silent input, such a state decays until it is denormal, which is slow, and rounding then keeps it
there for ever. All other primitives treat denormals as ONNX does.
"""

from collections import defaultdict

from glowbridge.backends.builtin.ir.expressions import DIVIDE, Apply, Expr, Literal, walk
from glowbridge.backends.builtin.ir.primitives import ControlFlow, Primitive, Recurrent, flatten
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.options import BuildOptions

# These give the same result for a denormal as for zero, to within a denormal. Log and Less don't.
_INSENSITIVE = {"Add", "Sub", "Mul", "Neg", "Abs", "Max", "Min", "Clip", "Tanh", "Sigmoid", "Erf"}


def flush_denormals(program: Program, _options: BuildOptions) -> list[Primitive]:
    """Mark the recurrent layers, and what lies between a state's input and its output."""
    primitives, states = program.primitives, program.network.states
    fed_by = _reachable(primitives, [state.input for state in states], backward=False)
    feeding = _reachable(primitives, [state.output for state in states], backward=True)
    for primitive in primitives:
        in_feedback_loop = bool(fed_by[primitive] & feeding[primitive])
        primitive.flush_denormals = in_feedback_loop and _is_insensitive(primitive)
    for primitive in flatten(primitives):
        primitive.flush_denormals |= isinstance(primitive, Recurrent)
    return primitives


def _reachable(order: list[Primitive], names: list[str], backward: bool) -> dict[Primitive, int]:
    """Return, for each primitive, a bit for each named buffer from which data flow reaches it."""
    bits: dict[str | None, int] = {name: 1 << i for i, name in enumerate(names)}
    carried: defaultdict[Buffer, int] = defaultdict(int)
    found = dict.fromkeys(order, 0)
    for primitive in reversed(order) if backward else order:
        reads, writes = primitive.reads(), primitive.writes()
        for view in writes if backward else reads:
            found[primitive] |= carried[view.buffer] | bits.get(view.buffer.name, 0)
        for view in reads if backward else writes:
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

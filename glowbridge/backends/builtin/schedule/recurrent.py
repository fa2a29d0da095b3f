"""Schedules `recurrent.hpp`."""

from glowbridge.backends.builtin.builder import allocate
from glowbridge.backends.builtin.calls import Aggregate, Call, Descriptor, Operand
from glowbridge.backends.builtin.cpp import template
from glowbridge.backends.builtin.functors import function
from glowbridge.backends.builtin.primitives import Recurrent
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.packing import pack, whole_vectors
from glowbridge.backends.builtin.schedule.tiling import Tiling, choose_tiling
from glowbridge.backends.builtin.views import FLOAT, View

# Projecting this many rows at once runs at full speed; more would only cost memory.
_PROJECTED_ROWS = 24


def schedule_recurrent(primitive: Recurrent, context: Context) -> Call:
    steps, batch, inputs = primitive.x.shape
    hidden = primitive.h.shape[-1]
    x = context.build.reshape(primitive.x, (steps * batch, inputs))
    weights, bias = primitive.input_weights, primitive.bias
    if primitive.kind == "GRU":
        weights, bias = (_candidate_first(view, context) for view in (weights, bias))
    weights, bias = _slots(weights, context), _slots(bias, context)

    chunked = context.for_speed and steps > 1 and batch < _PROJECTED_ROWS
    tiling = choose_tiling(steps * batch if chunked else batch, bias.size, inputs, context)
    # Whole tiles in every chunk but the last.
    chunk = tiling.rows * max(_PROJECTED_ROWS // (tiling.rows * batch), 1) if chunked else 1
    chunk = min(chunk, steps)
    slot = bias.size // primitive.bias.shape[0]
    gates = allocate([chunk * batch, slot if primitive.kind == "RNN" else 4 * slot], FLOAT)

    y_strides = primitive.y.strides[:2] if primitive.y else (0, 0)
    operands = (
        Descriptor("RecurrentShape", (steps, batch, inputs, hidden, chunk, *x.strides, *y_strides)),
        x,
        _pack(weights.insert_axis(0), tiling, context),
        context.build.contiguous(bias),
        primitive.active,
        primitive.initial_h,
        primitive.h,
        primitive.y,
        gates,
        _cell(primitive, context),
        "length" if context.any_length else str(steps),
    )
    call = Call(template("recurrent", str(tiling)), operands, result=primitive.y or primitive.h)
    call.multiply_adds = steps * batch * primitive.bias.size * (inputs + hidden)
    return call


def _cell(primitive: Recurrent, context: Context) -> Aggregate:
    batch, hidden = primitive.h.shape
    if primitive.kind == "GRU" and not primitive.linear_before_reset:
        matrices = whole_vectors(primitive.state_weights, context).move_axis(1, 0)
    else:
        matrices = _slots(primitive.state_weights, context).insert_axis(0)
    tiling = choose_tiling(batch, matrices.shape[-1], hidden, context)

    def padded(view: View | None) -> View | None:
        return view and context.build.contiguous(whole_vectors(view, context))

    flags: tuple[bool, ...] = ()
    members: tuple[Operand, ...] = ()
    if primitive.kind == "LSTM":
        flags = (primitive.peepholes is not None, primitive.input_forget)
        members = (padded(primitive.peepholes), primitive.initial_c, primitive.c)
    elif primitive.kind == "GRU":
        flags, members = (primitive.linear_before_reset,), (padded(primitive.candidate_bias),)
    activations = [function(expr, arguments=1) for expr in primitive.activations]
    return Aggregate(
        primitive.kind.capitalize(),
        (str(tiling), *flags, *activations),
        (_pack(matrices, tiling, context), *members, *activations),
    )


def _candidate_first(gates: View, context: Context) -> View:
    parts = [gates.select(-2, range(2, 3)), gates.select(-2, range(2))]
    return context.build.concat(parts, axis=-2)


def _slots(gates: View, context: Context) -> View:
    """Join (..., gates, hidden) into one axis, with each gate padded to whole vectors."""
    padded = whole_vectors(gates, context)
    *outer, count, slot = padded.shape
    return context.build.reshape(padded, (*outer, count * slot))


def _pack(matrices: View, tiling: Tiling, context: Context) -> View:
    return pack(matrices, tiling.vectors, tiling.tail_vectors, context)

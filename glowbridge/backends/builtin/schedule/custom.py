"""Schedules the call of a user's C function, through a functor that holds its pointers."""

from glowbridge.backends.builtin.ir.calls import Call, Functor
from glowbridge.backends.builtin.ir.primitives import CallFunction
from glowbridge.backends.builtin.schedule.context import Context


def schedule_function(primitive: CallFunction, _context: Context) -> Call:
    function = primitive.function
    lines = [f"  {parameter};" for parameter in function.parameters]
    arguments = ", ".join(function.tensors)
    lines.append(f"  GB_INLINE void operator()() const {{ ::{function.symbol}({arguments}); }}")
    functor = Functor("Custom", "\n".join(lines), (*primitive.inputs, *primitive.outs))
    return Call("call_function", (functor,), result=primitive.outs[0], function=function)

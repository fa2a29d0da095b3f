"""Finds the layers whose time depends on the values in their inputs, for the report.

A new kernel whose work depends on values needs a case here.
"""

import math
import re
from collections.abc import Iterator, Sequence

from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.expressions import Apply, Expr, walk
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import View
from glowbridge.bundle.variable_time import Cause, VariableTime
from glowbridge.graph.lengths import lengths_in
from glowbridge.targets import Target

# These have vector code for ordinary arguments, and leave the others to the C library.
_PARTLY_LIBRARY = {
    "Sin": "an angle is 8,192 or more, or not finite",
    "Cos": "an angle is 8,192 or more, or not finite",
    "Pow": "a base is negative, or a number is not finite",
}
_SCALAR_LIBRARY = (*_PARTLY_LIBRARY, "Atan")  # Without vectors, these always call it.
_ROUNDINGS = ("Floor", "Ceil", "Round")  # Most CPUs have an instruction for each of these.
_LIBRARY_FUNCTION = re.compile(r"GB_LIBRARY\((\w+)f\)")


def variable_times(
    program: Program, calls: Sequence[Call], target: Target, linked: Sequence[str] | None
) -> tuple[VariableTime, ...]:
    """Returns a record for each cause in each layer, and then those of the whole bundle.

    `linked` names the library functions that the object calls, or is None if they are unknown.
    """
    primitives = list(p.flatten(program.primitives))
    found = [*_fallbacks(calls)]
    found += [
        VariableTime(cause=cause, layers=primitive.layers, worst_case=worst_case)
        for primitive in primitives
        for cause, worst_case in (*_searches(primitive), *_library_calls(primitive, target, linked))
    ]
    found += _computed_lengths(primitives)
    found += _arithmetic(primitives, target)
    return tuple(dict.fromkeys(found))


def _fallbacks(calls: Sequence[Call]) -> Iterator[VariableTime]:
    for call in calls:
        yield from _fallbacks(call.inner())
        if call.skips_masked_keys:
            worst_case = "the mask hides no key, or a number is not finite"
            yield VariableTime(cause="attention mask", layers=call.layers, worst_case=worst_case)
        if call.fallback_slowdown:
            yield VariableTime(
                cause="Winograd fallback",
                layers=call.layers,
                worst_case="a NaN, a huge value, or a window far quieter than the rest of its "
                "input makes it compute directly; --optimize size has no such switch",
                slowdown=math.ceil(10 * call.fallback_slowdown) / 10,
            )


def _searches(primitive: p.Primitive) -> Iterator[tuple[Cause, str]]:
    """Yields the cause and the worst case if the primitive's values steer its control flow."""
    match primitive:
        case p.Branch():
            yield "branch", "the slower of its two bodies"
        case p.Loop(condition=condition, trip_count=trips) if not condition.is_constant:
            yield "loop", f"all {int(trips):,} iterations"
        case p.NonMaxSuppression(scores=scores):
            images, classes, boxes = map(int, scores.shape)
            kept = min(boxes, int(primitive.out.shape[0]))
            if primitive.most.is_constant:
                kept = min(kept, max(int(primitive.most.array().item()), 0))
            yield "suppression", f"{images * classes * boxes * kept:,} comparisons of two boxes"
        case p.FindTrue(mask=mask):
            yield "search", f"it tests {int(mask.size):,} elements, and stores each that is set"
        case p.Sort(x=x, count=count):
            depth = int(count).bit_length()
            yield "sort", f"each of {int(x.size):,} values passes through a heap {depth} deep"
        case p.Trees(x=x, tables=tables):
            yield "tree depth", f"{int(x.shape[0]) * tables.longest_walk:,} comparisons"
        case p.CallFunction(function=function):
            yield "custom function", f"that of {function.function}, which is not examined"
        case p.RoiAlign():
            sampled = "" if primitive.samples else ", since a bin takes a sample for each pixel"
            yield "region size", f"large regions inside the image{sampled}"
        case p.Recurrent(active=View(is_constant=False)):
            yield "sequence length", "every sequence is of full length"


def _library_calls(
    primitive: p.Primitive, target: Target, linked: Sequence[str] | None
) -> Iterator[tuple[Cause, str]]:
    if linked is not None and not linked:
        return
    members = [*vars(primitive).values(), *getattr(primitive, "activations", ())]
    nodes = (node for x in members if isinstance(x, Expr) for node in walk(x))
    for operation in (node.operation for node in nodes if isinstance(node, Apply)):
        name = operation.name
        if name in _PARTLY_LIBRARY and target.lanes > 1:
            yield "maths library", f"{name} calls the C library where {_PARTLY_LIBRARY[name]}"
        elif name in _ROUNDINGS and linked is None:
            yield "maths library", f"that of the C library's {name}, unless it is one instruction"
        elif _is_called(operation.code, linked) or (name in _SCALAR_LIBRARY and target.lanes == 1):
            yield "maths library", f"that of the C library's {name}"


def _is_called(code: str, linked: Sequence[str] | None) -> bool:
    """Whether `code` has a library function that the compiler left as a call, in any precision."""
    functions = _LIBRARY_FUNCTION.findall(code)
    return any(linked is None or x in linked or f"{x}f" in linked for x in functions)


def _computed_lengths(primitives: Sequence[p.Primitive]) -> Iterator[VariableTime]:
    """Yields one record for each length that a run computes, such as that of a filled cache."""
    users: dict[str, dict[str, None]] = {}
    for primitive in primitives:
        for length in lengths_in(primitive.sizes()):
            if length.is_computed:
                worst_case = f"{length.name!r} is {length.high:,}"
                users.setdefault(worst_case, {}).update(dict.fromkeys(primitive.layers))
    for worst_case, layers in users.items():
        yield VariableTime(cause="computed length", layers=tuple(layers), worst_case=worst_case)


def _arithmetic(primitives: Sequence[p.Primitive], target: Target) -> Iterator[VariableTime]:
    """Yields a record if the time of one float operation depends on its operands on this CPU."""
    floats = [x for x in primitives if any(view.dtype.kind == "f" for view in x.reads())]
    floats = [x for x in floats if target.float_abi != "soft" or not isinstance(x, p.Trees)]
    if floats and target.float_abi == "soft":
        worst_case = "that of the library that does float arithmetic in software"
        yield VariableTime(cause="software floats", worst_case=worst_case)
    elif target.machine == "x86_64" and not all(x.flush_denormals for x in floats):
        yield VariableTime(
            cause="denormals",
            worst_case="on some x86 CPUs, an operation on a number below 1e-38 takes over 100 "
            "cycles; the caller can prevent that by setting FTZ and DAZ",
        )

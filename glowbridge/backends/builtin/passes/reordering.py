"""The pass that reorders independent primitives to lower peak memory, for `--optimize size`."""

from itertools import accumulate

from glowbridge.backends.builtin.ir.primitives import ControlFlow, Primitive
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.options import BuildOptions


def reorder_for_memory(program: Program, options: BuildOptions) -> list[Primitive]:
    """Keep the model's order, unless a depth-first order has fewer bytes live at its peak."""
    primitives = program.primitives
    if options.optimize == "speed":
        return primitives
    needs = _dependencies(primitives)
    orders = [_depth_first(primitives, needs, backward) for backward in (False, True)]
    return min([primitives, *orders], key=_peak_bytes)


def _dependencies(primitives: list[Primitive]) -> dict[Primitive, list[Primitive]]:
    """Return what must run before each primitive.

    A buffer's writers keep their order. Checks, control flow, updates of caches and histories,
    and the stores of run-time lengths are fences.
    """
    needs: dict[Primitive, list[Primitive]] = {}
    last_writer: dict[Buffer, Primitive] = {}
    fence: list[Primitive] = []
    since_fence: list[Primitive] = []
    for primitive in primitives:
        touched = (view.buffer for view in primitive.reads() + primitive.writes())
        needs[primitive] = fence + [last_writer[b] for b in touched if b in last_writer]
        written = [view.buffer for view in primitive.writes()]
        last_writer.update(dict.fromkeys(written, primitive))
        is_seen_by_all = any(b.alias_of or b.role in ("length", "history") for b in written)
        if isinstance(primitive, ControlFlow) or not written or is_seen_by_all:
            needs[primitive] += since_fence
            fence, since_fence = [primitive], []
        else:
            since_fence.append(primitive)
    return needs


def _depth_first(
    primitives: list[Primitive], needs: dict[Primitive, list[Primitive]], backward: bool
) -> list[Primitive]:
    """Run each primitive as late as possible, visiting its operands in order or `backward`."""
    needed = {other for others in needs.values() for other in others}
    pending = [(primitive, False) for primitive in reversed(primitives) if primitive not in needed]
    done: dict[Primitive, None] = {}
    while pending:
        primitive, is_ready = pending.pop()
        if is_ready:
            done[primitive] = None
        elif primitive not in done:
            others = needs[primitive] if backward else needs[primitive][::-1]
            pending += [(primitive, True), *((other, False) for other in others)]
    return list(done)


def _peak_bytes(order: list[Primitive]) -> int:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for index, primitive in enumerate(order):
        for view in primitive.reads() + primitive.writes():
            if view.buffer.role == "activation":
                lifetimes[view.buffer] = lifetimes.get(view.buffer, (index,))[0], index
    changes = [0] * (len(order) + 1)
    for buffer, (first, last) in lifetimes.items():
        changes[first] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
    return max(accumulate(changes))

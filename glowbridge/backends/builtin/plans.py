"""Chooses among the plans of a program, which trade instructions for RAM.

The first plan runs each layer whole. The others run chains of layers by rows (`passes/rows/`). They
are the same whatever the budget, so a figure that one compile reports is one that another can meet.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.primitives import Primitive
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.memory.regions import Regions, lay_out, plan_activations
from glowbridge.backends.builtin.passes.rows.costs import instructions
from glowbridge.backends.builtin.passes.rows.layouts import with_channels_last
from glowbridge.backends.builtin.passes.rows.loops import loop_over_rows
from glowbridge.backends.builtin.passes.rows.search import Search, Segment
from glowbridge.backends.builtin.schedule import Scheduler
from glowbridge.bundle.plan import Alternative
from glowbridge.graph.weight_store import release_memory
from glowbridge.options import BuildOptions

# Without a budget, `--optimize size` takes a plan that adds at most this share of instructions, if
# it saves enough bytes to be worth the code of its loops.
_NEARLY_FREE = 0.02
_LEAST_SAVING = 32 << 10
_LEAST_SEARCHED = 8 << 10  # Fewer bytes of activations are searched only for a budget.


@dataclass(frozen=True)
class _Plan:
    program: Program
    calls: list[Call]
    figures: Alternative


def choose_plan(
    orders: Sequence[Program], options: BuildOptions
) -> tuple[Program, list[Call], Regions]:
    """Schedule and lay out the fastest plan that fits the RAM, or else the smallest.

    `orders` are the orders in which the program's layers may run.
    """
    scheduler = Scheduler(options)
    wholes = (_laid_out(program, scheduler.schedule(program)) for program in orders)
    program, calls, regions = min(wholes, key=lambda plan: plan[2].activations.size)
    size = regions.activations.size
    room = options.max_activations
    if room is None and options.max_ram is not None:
        room = options.max_ram - regions.mutable_size
    is_large = options.optimize == "size" and size >= _LEAST_SEARCHED
    if not is_large and (room is None or size <= room):
        return program, calls, regions

    count = round(sum(instructions(primitive, options) for primitive in program.primitives))
    figures = Alternative(activations=size, instructions=count, loops=0, looped_layers=0)
    whole = _Plan(program, calls, figures)
    plans = list(_best_for_their_size([whole, *_plans_by_rows(whole, scheduler, options)]))
    if room is not None:
        chosen = next((plan for plan in plans if plan.figures.activations <= room), plans[-1])
    else:
        *_, chosen = (x for x in plans if x.figures.instructions <= (1 + _NEARLY_FREE) * count)
        chosen = chosen if size - chosen.figures.activations >= _LEAST_SAVING else whole
    alternatives = tuple(plan.figures for plan in plans) if len(plans) > 1 else ()
    if chosen is not whole:
        program, calls, regions = _laid_out(chosen.program, chosen.calls)
    recorded = regions.recorded.model_copy(update={"alternatives": alternatives})
    return program, calls, replace(regions, recorded=recorded)


def _laid_out(program: Program, calls: list[Call]) -> tuple[Program, list[Call], Regions]:
    release_memory()  # The weights are packed now, and laying them out copies them once more.
    io_buffers = [*program.inputs, *program.outputs, *program.lengths.values()]
    return program, calls, lay_out(calls, io_buffers)


def _plans_by_rows(whole: _Plan, scheduler: Scheduler, options: BuildOptions) -> Iterator[_Plan]:
    loops: dict[Segment, list[Primitive]] = {}  # Plans share these, so each is scheduled once.
    by_rows = with_channels_last(whole.program)
    scheduler.schedule(by_rows)
    for chains in Search(by_rows, scheduler.calls, options).plans():
        primitives = list(by_rows.primitives)
        for each in reversed(chains):
            assert each.chain
            loops[each] = loops.get(each) or loop_over_rows(each.chain, each.band)
            primitives[each.start : each.end] = loops[each]
        program = replace(by_rows, primitives=primitives)
        calls = scheduler.schedule(program)
        added = sum(each.added_instructions for each in chains)
        figures = Alternative(
            activations=plan_activations(calls).size,
            instructions=whole.figures.instructions + round(added),
            loops=len(chains),
            looped_layers=sum(each.end - each.start for each in chains),
        )
        yield _Plan(program, calls, figures)


def _best_for_their_size(plans: list[_Plan]) -> Iterator[_Plan]:
    """Yield the plans from the fastest on, but none that a faster one is as small as."""
    least = math.inf
    for plan in sorted(plans, key=lambda plan: plan.figures.instructions):
        if plan.figures.activations < least:
            least = plan.figures.activations
            yield plan

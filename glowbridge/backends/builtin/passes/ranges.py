"""The pass that finds a tensor's minimum and maximum in one sweep, for dynamic quantization."""

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.functions import MAX, MIN
from glowbridge.backends.builtin.ir.primitives import FindRange, Map, Primitive, Reduce
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.options import BuildOptions

_FEWEST_ELEMENTS = 1024


def merge_ranges(program: Program, options: BuildOptions) -> list[Primitive]:
    if options.optimize != "speed":
        return program.primitives
    reductions = {p: x for p in program.primitives if isinstance(p, Reduce) and (x := _whole(p))}
    least, most = ({x for p, x in reductions.items() if p.combine is c} for c in (MIN, MAX))
    ranges: dict[View, View] = {}
    result: list[Primitive] = []
    for primitive in program.primitives:
        x = reductions.get(primitive) if isinstance(primitive, Reduce) else None
        if not isinstance(primitive, Reduce) or x is None or x not in least & most:
            result.append(primitive)
            continue
        if x not in ranges:
            ranges[x] = allocate([2], FLOAT)
            result.append(FindRange(ranges[x], x, layers=primitive.layers))
        bound = ranges[x].at(0, int(primitive.combine is MAX)).broadcast(primitive.out.shape)
        result.append(Map(primitive.out, expr=e.load(bound), layers=primitive.layers))
    return result


def _whole(reduce: Reduce) -> View | None:
    """Return the floats of which this takes just the minimum or maximum, if they have no gaps."""
    term, is_extreme = reduce.term, reduce.combine is MIN or reduce.combine is MAX
    if not is_extreme or reduce.out.size != 1 or not isinstance(reduce.expr, e.Argument):
        return None
    if not isinstance(term, e.Load) or term.offset or term.dtype != FLOAT:
        return None
    x = term.view.permute(term.view.memory_order)
    return x if x.is_contiguous and int(x.size) >= _FEWEST_ELEMENTS else None

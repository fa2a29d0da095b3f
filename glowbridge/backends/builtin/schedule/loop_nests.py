"""Schedules the primitives whose kernels are plain loops over rows and columns.

They are maps, scatters, range checks, reductions, scans, sorts, softmax and standardization. Where
the order of the loops is free, it follows the operands' layout in memory.
"""

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.calls import Call, Descriptor, Functor
from glowbridge.backends.builtin.ir.cpp import literal
from glowbridge.backends.builtin.ir.functions import AND, LESS_OR_EQUAL
from glowbridge.backends.builtin.ir.views import FLOAT, INT32, View
from glowbridge.backends.builtin.schedule.axes import count, sizes_descriptor, split
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, function, functor
from glowbridge.backends.builtin.schedule.transpose import schedule_transpose
from glowbridge.graph.lengths import lowest, minimum

# Fewer columns than this, such as an image's three colours, waste most of a vector.
_FEW_COLUMNS = 4
# Reducing this many vectors side by side hides the latency of combining them.
_MIN_WIDTH = 4


def schedule_map(primitive: p.Map, context: Context) -> Call:
    out, expr = primitive.out, primitive.expr
    views = [out, *primitive.reads()]
    rows, columns = split(out.memory_order, views)
    if call := schedule_transpose(primitive, rows, columns, context):
        return call
    if count(out.shape, columns) < _FEW_COLUMNS:
        outer, inner = split(rows, views)
        if count(out.shape, inner) > count(out.shape, columns):
            rows, columns = [*outer, *columns], inner
    space = Space(rows, columns, e.is_vectorizable(expr, columns))
    body = functor(expr, out, space, static=context.for_speed)
    return Call("map", (sizes_descriptor("LoopShape", out.shape, rows, columns), body))


def schedule_scatter(primitive: p.Scatter, context: Context) -> Call:
    target, offset, expr = primitive.target, primitive.offset, primitive.update
    if primitive.initial:
        context.build.store(primitive.out, primitive.initial)
    present = e.Load(target.dtype, target, offset)
    if primitive.combine:
        expr = primitive.combine(present, expr)
    # Updates that replace each other must run in order, so that the last one wins.
    order = target.memory_order if primitive.combine and not offset else range(target.rank)
    rows, columns = split(order, [x.view for x in e.loads(present) + e.loads(expr)])
    # The lanes of a vector must go to different elements, a fixed distance apart.
    regular = bool(target.pitch(columns)) and not (offset and e.varying(offset, columns))
    space = Space(rows, columns, regular and e.is_vectorizable(expr, columns))
    body = functor(expr, target, space, static=context.for_speed, offset=offset)
    return Call("map", (sizes_descriptor("LoopShape", target.shape, rows, columns), body))


def schedule_check(primitive: p.CheckRange, context: Context) -> Call:
    values = primitive.values
    for axis, size in enumerate(values.shape):
        if values.strides[axis] == 0 and lowest(size) > 0:  # A repeated value is checked once.
            values = values.narrow(axis, 0, 1)
    rows, columns = split(values.memory_order, [values])
    test = AND(
        LESS_OR_EQUAL(primitive.low, e.load(values)), LESS_OR_EQUAL(e.load(values), primitive.high)
    )
    body = functor(test, None, Space(rows, columns, vectorized=False), static=context.for_speed)
    shape = sizes_descriptor("LoopShape", values.shape, rows, columns)
    return Call("require", (shape, body, primitive.status.value), fallible=True)


def schedule_reduce(primitive: p.Reduce, context: Context) -> Call:
    out, term = primitive.out, primitive.term
    shape = out.shape + primitive.reduced
    sources = [node.view for node in e.loads(term)]
    largest = max(sources, key=lambda view: view.footprint, default=None)
    order = largest.memory_order if largest else range(len(shape))
    kept = [axis for axis in order if axis < out.rank]
    reduced = [axis for axis in order if axis >= out.rank]

    combine = primitive.combine(e.Argument(term.dtype, 0), e.Argument(term.dtype, 1))

    # Vectors run along whichever axis is innermost in memory, unless that is reduced and short.
    rows, columns = split(kept, [*sources, out, *(x.view for x in e.loads(primitive.expr))])
    depth, run = split(reduced, sources)
    innermost = next((axis for axis in reversed(order) if shape[axis] > 1), None)
    lanes, across = context.target.lanes, count(shape, columns)
    slides = largest is not None and largest.pitch(columns) == 1 and across >= lanes
    is_dense = innermost in columns or slides  # A window's taps may be as close as its pixels.
    if (
        (is_dense or count(shape, run) < lanes <= across)
        and term.dtype in (FLOAT, INT32)
        and e.is_vectorizable(combine, ())
        and e.is_vectorizable(term, columns)
    ):
        width = _width(term, across, context) if is_dense else 1
        kernel, arguments, depth, vectorized = "reduce_columns", [width], reduced, True
        result_space = Space(rows, columns, e.is_vectorizable(primitive.expr, columns))
    else:
        kernel, arguments, rows, columns = "reduce_rows", [], kept, run
        vectorized = term.dtype == FLOAT and e.is_vectorizable(term, columns)
        result_space = Space(rows, (), vectorized=False)

    operands = (
        sizes_descriptor("ReduceShape", shape, rows, depth, columns),
        literal(primitive.identity, term.dtype),
        function(combine, arguments=2),
        functor(term, None, Space([*rows, *depth], columns, vectorized), static=context.for_speed),
        functor(primitive.expr, out, result_space, static=context.for_speed),
    )
    return Call(kernel, operands, tuple(arguments))


def schedule_find_range(primitive: p.FindRange, _context: Context) -> Call:
    shape = Descriptor("LoopShape", (1, primitive.x.size))
    return Call("find_range", (shape, primitive.x, primitive.out))


def _width(term: e.Expr, columns: int, context: Context) -> int:
    """Returns how many vectors to reduce side by side. More mean fewer passes over the rows."""
    vectors = int(columns) // context.target.lanes
    if not context.for_speed or context.target.lanes == 1 or vectors < _MIN_WIDTH:
        return 1
    # A cheap term leaves three quarters of the registers for the running totals.
    most = _MIN_WIDTH if e.cost(term) >= e.COSTLY else context.target.registers * 3 // 4
    widths = range(min(most, vectors), _MIN_WIDTH - 1, -1)
    # Each whole group takes one pass, and so does each vector that is left over.
    return min(widths, key=lambda n: vectors // n + vectors % n)


def _rows_of(x: View) -> Descriptor:
    return sizes_descriptor("LoopShape", x.shape, range(x.rank - 1), [x.rank - 1])


def _row_starts(x: View, context: Context) -> Functor:
    """Returns the functor that finds each row of a tensor in which run-time lengths leave gaps."""
    starts = e.position(x.shape[:-1], x.strides[:-1])
    return functor(starts, None, Space(range(x.rank - 1), (), False), static=context.for_speed)


def _nonempty_rows(x: View, columns: int) -> tuple[int, int]:
    """Returns the rows and columns of `x`, or no rows at all while `columns` is zero."""
    return count(x.shape, range(x.rank - 1)) * minimum(columns, 1), x.shape[-1]


def schedule_softmax(primitive: p.Softmax, context: Context) -> Call:
    x, out = primitive.x, primitive.out
    shared = (x,) if x.offset == 0 and out.covers_buffer else ()
    if x.is_contiguous:
        return Call("softmax", (_rows_of(x), x, out), result=out, may_overwrite=shared)
    operands = (_rows_of(x), _row_starts(x, context), x, out)
    return Call("softmax_with_gaps", operands, result=out, may_overwrite=shared)


def schedule_standardize(primitive: p.Standardize, context: Context) -> Call:
    x, epsilon = primitive.x, literal(primitive.epsilon, FLOAT)
    operands = (x, epsilon, context.epilogue(primitive))
    if x.is_contiguous:
        return Call("standardize", (_rows_of(x), *operands))
    return Call("standardize_with_gaps", (_rows_of(x), _row_starts(x, context), *operands))


def _scalar_functor(expr: e.Expr, out: View | None, rank: int, context: Context) -> Functor:
    space = Space(range(rank - 1), [rank - 1], vectorized=False)
    return functor(expr, out, space, static=context.for_speed)


def schedule_scan(primitive: p.Scan, context: Context) -> Call:
    x = primitive.x
    operands = (
        Descriptor("LoopShape", _nonempty_rows(x, x.shape[-1])),
        function(primitive.combine(e.Argument(x.dtype, 0), e.Argument(x.dtype, 1)), arguments=2),
        _scalar_functor(e.load(x), None, x.rank, context),
        _scalar_functor(primitive.expr, primitive.out, x.rank, context),
    )
    return Call("scan", operands)


def schedule_sort(primitive: p.Sort, context: Context) -> Call:
    x, out = primitive.x, primitive.out
    shape = Descriptor("SortShape", (*_nonempty_rows(x, primitive.count), primitive.count))
    key = _scalar_functor(e.load(x), None, x.rank, context)
    return Call("sort", (shape, key, out), (primitive.descending,), result=out)

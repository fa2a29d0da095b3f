"""Decides which kernel calls are divided into tasks under `--threads`, and into how many.

The kernels themselves find each task's part of the work, as `tasks.hpp` describes.
"""

from collections.abc import Sequence

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.calls import Call, Tasks
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.bundle.compiled import aligned
from glowbridge.graph.lengths import lowest
from glowbridge.targets import Target

# The kernels that ask `task_of(shape)` for their part. Any other runs on the calling thread.
DIVISIBLE_KERNELS = frozenset(
    {
        "attention",
        "cache_attention",
        "blocked_matmul",
        "channelwise",
        "channelwise_any_width",
        "convolution",
        "dot_matmul",
        "few_filter_convolution",
        "im2col_convolution",
        "integer_convolution",
        "integer_depthwise",
        "integer_matmul",
        "integer_winograd",
        "map",
        "matmul",
        "quantize_blocks",
        "reduce_columns",
        "reduce_rows",
        "shared_channelwise",
        "softmax",
        "softmax_with_gaps",
        "standardize",
        "standardize_with_gaps",
        "transpose",
        "winograd",
    }
)
# A task must take about this many cycles, to repay handing it over and moving its data.
_LEAST_CYCLES = 6000
# Work is counted in multiply-adds. Storing a result, or one operation on it, takes about this many.
_STORE, _OPERATION = 12, 2
_NORMALIZATION = 24  # Its passes over a row take this many more for each element.
# A core that prefetched past the end of its scratch would take those bytes from another's cache.
_PREFETCH_REACH = 4096


def divide_into_tasks(
    call: Call, primitive: p.Primitive, copies: Sequence[p.Primitive], most: int, target: Target
) -> None:
    """Gives the call up to `most` tasks if it is large enough. `copies` prepare its operands."""
    if call.kernel not in DIVISIBLE_KERNELS or _depends_on_order(primitive):
        return
    work, least = _work(call, primitive), _LEAST_CYCLES * 2 * target.lanes
    count = min(int(work) // least, most)
    if count < 2:
        return
    given = {view.buffer for x in (primitive, *copies) for view in (*x.reads(), *x.writes())}
    used = {view.buffer for view in call.views() if view.buffer.role == "activation"}
    gap = _PREFETCH_REACH if target.optimize == "speed" else 0
    scratch = {buffer: _repeat(buffer, count, gap) for buffer in used - given}
    call.tasks = Tasks(count, scratch, None if lowest(work) >= count * least else (work, least))
    call.may_overlap = None  # That relies on the rows being written in order.


def _depends_on_order(primitive: p.Primitive) -> bool:
    """Whether one task could touch an element that another writes."""
    if isinstance(primitive, p.Scatter):
        return True
    # The integer kernels read a little past their input, where a concatenation has the result.
    written = {view.buffer for view in primitive.writes()}
    return isinstance(primitive, p.IntegerConvolution) and primitive.x.buffer in written


def _work(call: Call, primitive: p.Primitive) -> int:
    """Estimates the call's time, in multiply-adds. Fetching a byte of weights counts as one."""
    results = sum(view.size for view in primitive.writes())
    each = _STORE
    if isinstance(primitive, p.Producer):
        each += _OPERATION * e.cost(primitive.expr)
    if isinstance(primitive, p.Softmax | p.Standardize):
        each += _NORMALIZATION
    work = results * each + call.multiply_adds
    if isinstance(primitive, p.Reduce | p.Channelwise):  # Their time goes to reading.
        work += _OPERATION * sum(view.size for view in primitive.reads() if not view.is_constant)
    if call.multiply_adds:
        work += sum(b.nbytes for b in {v.buffer for v in call.views() if v.is_constant})
    return work


def _repeat(scratch: Buffer, count: int, gap: int) -> int:
    """Enlarges a buffer to `count` copies that share no cache line, and returns their pitch."""
    pitch = (aligned(scratch.nbytes) + gap) // scratch.dtype.itemsize
    scratch.size = pitch * count
    return pitch

"""Checks the invariants of the built-in back end's IR. `conftest.py` runs it after every pass.

- Every view lies within its buffer.
- Each primitive's operands agree in shape and type.
- Each element of an activation or an output is written once, before anything reads it. Inputs and
  constants are never written, and the outputs are complete at the end.
- Once the passes have begun, a ring's append follows all its reads, and all that can fail.

The last rule has three exceptions. Both blocks of a Branch write its results. A Loop writes its
state again in each iteration. A Scatter without `initial` stores at positions that are known only
at run time (a row of a Loop's result, or a cache's new entry), and counts as writing all of `out`.

Shapes must agree as expressions. Elements are followed with each run-time length at its longest.
"""

from dataclasses import replace

import numpy as np

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.functions import WHERE
from glowbridge.backends.builtin.ir.row_loop import RowLoop, SlideRows
from glowbridge.backends.builtin.ir.views import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    is_static,
)
from glowbridge.graph.lengths import lengths_in, size_at

# Of a larger buffer that is written in pieces, only the number of written elements is followed.
_LARGEST_MASK = 1 << 22
_GIVEN = ("input", "constant", "history", "iota")
_ARITHMETIC = (e.ADD, e.SUBTRACT, e.MULTIPLY, e.DIVIDE)


class InvalidProgramError(AssertionError):
    pass


def check_program(program, stage):
    """Raise an error that names the stage, the primitive and the first rule that it breaks."""
    try:
        written = _Written()
        _check_block(program.primitives, written)
        if stage != "lower":
            _check_appends(program.primitives)
        for output in program.outputs:
            _require(written.is_complete(output), f"the output {output.name!r} is not complete")
    except InvalidProgramError as error:
        raise InvalidProgramError(f"after {stage}: {error}") from None


def _require(holds, message):
    if not holds:
        raise InvalidProgramError(message)


def _check_appends(primitives):
    appended = set()
    for primitive in primitives:
        if isinstance(primitive, p.ReadHistory | p.GatherHistory | p.AppendHistory):
            _require(primitive.ring not in appended, "a ring is used after its append")
        if isinstance(primitive, p.AppendHistory):
            appended.add(primitive.ring)
        may_fail = isinstance(primitive, p.CheckRange | p.Branch | p.Loop)
        _require(not (may_fail and appended), "a step can fail after it has changed a ring")


def _check_block(primitives, written, loop_state=frozenset()):
    for primitive in primitives:
        try:
            if isinstance(primitive, RowLoop):
                _check_row_loop(primitive, written)
            elif isinstance(primitive, p.ControlFlow):
                _check_control_flow(primitive, written, loop_state)
            else:
                _check_primitive(primitive, written, loop_state)
        except InvalidProgramError as error:
            where = f"{type(primitive).__name__} {list(primitive.layers)}"
            raise InvalidProgramError(f"{where}: {error}") from None


def _check_primitive(primitive, written, loop_state):
    reads, writes = primitive.reads(), primitive.writes()
    for view in reads + writes:
        _check_bounds(view)
    _check_operands(primitive)
    for view in reads:
        written.read(view)
    if isinstance(primitive, p.Scatter):
        written.write(primitive.out, may_repeat=primitive.initial is None)
    elif not isinstance(primitive, p.AppendHistory):
        for view in writes:
            written.write(view, may_repeat=view in loop_state)


def _check_control_flow(control, written, loop_state):
    _require(control.condition.dtype == BOOL and control.condition.size == 1, "bad condition")
    if isinstance(control, p.Branch):
        written.read(control.condition)
        for block in control.blocks:
            inside = written.copy()
            _check_block(block.primitives, inside, loop_state)
            for out in control.outs:
                inside.read(out, "a block leaves a result unwritten")
    else:
        entry, body, latch = (block.primitives for block in control.blocks)
        _check_block(entry, written)
        written.write(control.counter)
        written.read(control.condition)
        inside = written.copy()
        _check_block(body, inside)
        _check_block(latch, inside, set(control.outs))
        for out in control.outs:
            inside.read(out, "the blocks leave a result unwritten")
    # Only the results are visible after the blocks.
    for out in control.outs:
        if out.buffer.role != "history":
            written.write(out, may_repeat=True)


def _check_row_loop(loop, written):
    """Check each stage at its first and last place. `test_rows.py` checks what they compute."""
    inside = {view.buffer for stage in loop.inner() for view in stage.writes()}
    for stage, steps in loop.stages():
        if not isinstance(stage, SlideRows):
            _check_operands(stage)
        for view in stage.reads() + stage.writes():
            _check_bounds(view)
            if motion := steps.motions.get(view.buffer):
                back = (motion.places - 1) * motion.pitch
                _check_bounds(replace(view, offset=view.offset - back))
            if view.buffer not in inside:
                written.read(view)
    for out in loop.outs:
        written.write(out)


def _longest(size):
    """Return a size's value when every length is at its upper bound."""
    return (
        size_at(size, {x.name: x.high for x in lengths_in([size])}) if lengths_in([size]) else size
    )


def _at_longest(view):
    return replace(view, shape=tuple(map(_longest, view.shape)), offset=_longest(view.offset))


def _used(buffer):
    return _longest(buffer.used or buffer.size)


def _check_bounds(view):
    _require(is_static(*view.strides, view.buffer.size), "a stride depends on a length")
    view = _at_longest(view)
    spans = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    low = view.offset + sum(span for span in spans if span < 0)
    high = view.offset + sum(span for span in spans if span > 0)
    is_inside = not view.size or 0 <= low <= high < view.buffer.size
    _require(is_inside, f"a view of elements {low}..{high} leaves its buffer of {view.buffer.size}")


class _Written:
    """Which elements have been written. A buffer has a mask only while it is partly written."""

    def __init__(self):
        self._counts, self._masks = {}, {}

    def copy(self):
        other = _Written()
        other._counts = dict(self._counts)
        other._masks = {buffer: mask.copy() for buffer, mask in self._masks.items()}
        return other

    def is_complete(self, buffer):
        return buffer.role in _GIVEN or self._counts.get(buffer, 0) >= _used(buffer)

    def read(self, view, message="it reads an element that has not been written"):
        view = _at_longest(view)
        if view.size and not self.is_complete(view.buffer):
            is_masked = view.buffer in self._masks
            _require(self._mask(view).all() if is_masked else view.buffer in self._counts, message)

    def write(self, view, may_repeat=False):
        buffer, twice = view.buffer, "it writes an element twice"
        _require(
            buffer.role in ("activation", "output", "length"), f"it writes to its {buffer.role}"
        )
        before = self._counts.get(buffer, 0)
        covers_buffer, view = view.covers_buffer, _at_longest(view)
        if covers_buffer or before == _used(buffer):
            count = _used(buffer)
        elif buffer.size > _LARGEST_MASK:
            count = min(before + view.footprint, buffer.size)
        else:
            self._mask(view)[...] = True
            count = np.count_nonzero(self._masks[buffer])
        _require(may_repeat or count == before + view.size, twice)
        self._counts[buffer] = count

    def _mask(self, view):
        """Return the part of the buffer's mask that `view` sees, without its broadcast repeats."""
        if view.buffer not in self._masks:
            self._masks[view.buffer] = np.zeros(view.buffer.size, bool)
        shape = [n if step else min(n, 1) for n, step in zip(view.shape, view.strides, strict=True)]
        mask = self._masks[view.buffer][view.offset :]
        return np.lib.stride_tricks.as_strided(mask, shape, view.strides)


def _check_expression(expr, shape, dtype=None):
    _types_agree(expr.dtype, expr.dtype if dtype is None else dtype)
    for node in e.walk(expr):
        if isinstance(node, e.Load):
            _shapes_agree(node.view.shape, shape)
            _types_agree(node.dtype, node.view.dtype)
            _require(not node.offset or e.is_integer(node.offset.dtype), "an offset is no integer")
        elif isinstance(node, e.Apply) and node.operation is WHERE:
            _types_agree(node.operands[0].dtype, BOOL)
            _types_agree(node.dtype, *(x.dtype for x in node.operands[1:]))
        elif isinstance(node, e.Apply) and any(node.operation is x for x in _ARITHMETIC):
            _types_agree(node.dtype, *(x.dtype for x in node.operands))


def _shapes_agree(*shapes):
    if len(set(map(tuple, shapes))) > 1:
        raise InvalidProgramError(f"the shapes {shapes} differ")


def _types_agree(*dtypes):
    if len(set(dtypes)) > 1:
        raise InvalidProgramError(f"the types {[str(dtype) for dtype in dtypes]} differ")


def _check_product(a, b, out):
    """Check that `out` is the shape of (*batch, rows, depth) times (*batch, depth, columns)."""
    _shapes_agree(a[:-1], out[:-1])
    _shapes_agree(b, (*out[:-2], a[-1], out[-1]))


def _check_convolution(layer, weights, groups):
    x, out, taps = layer.x.shape, layer.out.shape, [window.taps for window in layer.windows]
    _shapes_agree((len(x), x[0]), (len(out), out[0]), (len(taps) + 2, out[0]))
    _shapes_agree(weights, (*taps, x[-1] // groups, out[-1]))


def _check_operands(primitive):
    """A new kind of primitive needs a case here."""
    x, out = getattr(primitive, "x", None), getattr(primitive, "out", None)
    if isinstance(primitive, p.Producer):
        _check_expression(primitive.expr, out.shape, out.dtype)
    match primitive:
        case p.Map():
            is_closed = not any(isinstance(node, e.Argument) for node in e.walk(primitive.expr))
            _require(is_closed, "it has no result of its own for an Argument to stand for")
        case p.Reduce():
            _check_expression(primitive.term, out.shape + primitive.reduced)
        case p.FindRange():
            _shapes_agree(out.shape, [2])
            _require(x.is_contiguous and x.dtype == FLOAT, "its input is not contiguous floats")
        case p.Scan():
            _shapes_agree(x.shape, out.shape)
        case p.Standardize() | p.Softmax():
            _shapes_agree(x.shape, out.shape)
            _types_agree(x.dtype, FLOAT)
            _require(x.is_row_major, "its input is not row-major")
        case p.Sort():
            _shapes_agree([x.at(-1, 0).size * primitive.count], [out.size])
            _require(out.is_contiguous, "its result is not contiguous")
            _types_agree(out.dtype, INT64)
        case p.Scatter(target=target):
            _require(target.buffer is out.buffer, "its target is not in its result")
            _check_expression(primitive.update, target.shape, out.dtype)
            if primitive.offset:
                _check_expression(primitive.offset, target.shape)
            if primitive.initial:
                _check_expression(primitive.initial, out.shape, out.dtype)
        case p.Lookup(table=table, indices=indices):
            _shapes_agree(out.shape, (*indices.shape, table.shape[1]))
            _types_agree(indices.dtype, INT32)
        case p.MatMul(a=a, b=b):
            _check_product(a.shape, b.shape, out.shape)
            _types_agree(a.dtype, b.dtype, FLOAT)
        case p.Attention(queries=queries, keys=keys):
            scores = (*queries.shape[:-1], keys.shape[-1])
            _check_product(queries.shape, keys.shape, scores)
            _check_expression(primitive.score, scores, FLOAT)
            _check_product(scores, primitive.values.shape, out.shape)
        case p.Fourier():
            _shapes_agree(x.shape[:-2], out.shape[:-2])
            _require(max(x.shape[-1], out.shape[-1]) <= primitive.length, "its length is too short")
            _check_expression(primitive.samples or e.load(x), x.shape, FLOAT)
        case p.Spectrogram(filters=filters):
            levels = (*x.shape[:-2], primitive.length // 2 + 1)
            _check_expression(primitive.samples or e.load(x), x.shape, FLOAT)
            _check_expression(primitive.level, levels, FLOAT)
            _shapes_agree(out.shape, (*levels[:-1], filters.shape[1]) if filters else levels)
        case p.OverlapAdd():
            _shapes_agree(x.shape[2:], primitive.scales.shape, (2, primitive.length // 2 + 1))
            _shapes_agree(x.shape[:1], out.shape[:1])
        case p.Convolution(weights=weights):
            _check_convolution(primitive, weights.shape, primitive.groups)
            _types_agree(x.dtype, weights.dtype, FLOAT)
        case p.Channelwise(weights=weights):
            _shapes_agree(
                (x.rank, x.shape[0], x.shape[-1]), (out.rank, out.shape[0], out.shape[-1])
            )
            if weights:
                _check_convolution(primitive, weights.insert_axis(-2).shape, x.shape[-1])
        case p.InvertedResidual(expanded_shape=wide):
            _check_expression(primitive.expansion_activation, wide, FLOAT)
            _check_expression(primitive.depthwise_activation, (*out.shape[:-1], wide[-1]), FLOAT)
            _shapes_agree(primitive.expansion_weights.shape[-2:], (x.shape[-1], wide[-1]))
            _shapes_agree(primitive.depthwise_weights.shape[-1:], wide[-1:])
            _shapes_agree(primitive.projection_weights.shape, (1, 1, wide[-1], out.shape[-1]))
        case p.IntegerConvolution() | p.RequantizedConvolution():
            _check_convolution(primitive, primitive.weights.shape, primitive.groups)
            _shapes_agree(primitive.bias.shape, out.shape[-1:])
            _types_agree(primitive.fill.dtype, x.dtype)
            _types_agree(primitive.bias.dtype, INT32)
        case p.QuantizeBlocks(scales=scales):
            _shapes_agree(x.shape, primitive.levels.shape, (scales.shape[0], x.shape[1]))
            _shapes_agree(scales.shape, primitive.sums.shape)
            _require(all(v.is_contiguous for v in (x, *primitive.writes())), "it has gaps")
        case p.BlockMatMul(levels=levels):
            rows = out.size // out.shape[-1]
            _check_product(levels.shape, primitive.weights.shape, (rows, out.shape[-1]))
            _shapes_agree(primitive.scales.shape, primitive.sums.shape)
        case p.GatherColumns():
            _shapes_agree([out.size], [primitive.columns.size * primitive.weights.shape[0]])
            _types_agree(primitive.columns.dtype, INT32)
        case p.Requantize():
            _shapes_agree(primitive.sums.shape, out.shape)
            _require(out.dtype in e.LANE_INTEGERS, f"its result has the type {out.dtype}")
        case p.Recurrent(h=h, bias=bias):
            inputs = (primitive.embedding or x).shape[-1]
            _shapes_agree(primitive.input_weights.shape, (inputs, *bias.shape))
            _shapes_agree(primitive.state_weights.shape, (h.shape[-1], *bias.shape))
            states = filter(None, (h, primitive.c, primitive.initial_h, primitive.initial_c))
            _shapes_agree((x.shape[1], bias.shape[-1]), *(state.shape for state in states))
            if primitive.y:
                _shapes_agree(primitive.y.shape, (x.shape[0], *h.shape))
        case p.FindTrue():
            _types_agree(out.dtype, primitive.count.dtype, INT32)
        case p.NonMaxSuppression(scores=scores):
            _shapes_agree(primitive.boxes.shape, (scores.shape[0], scores.shape[2], 4))
            _types_agree(primitive.boxes.dtype, scores.dtype, FLOAT)
        case p.Trees(scores=scores, label=label):
            _shapes_agree(x.shape[:1], scores.shape[:1], (label or scores).shape[:1])
            _require(all(v.is_row_major for v in (x, *primitive.writes())), "it is not row-major")
        case p.CallFunction():
            views = (*primitive.reads(), *primitive.writes())
            _require(all(view.is_contiguous for view in views), "it has gaps")
        case p.RoiAlign():
            _shapes_agree(primitive.regions.shape, (*primitive.images.shape, 4), (out.shape[0], 4))
            _shapes_agree(x.shape[3:], out.shape[3:])
        case p.ReadHistory(ring=ring):
            runs, count, width = out.shape
            _shapes_agree([width], ring.shape[1:])
            _shapes_agree(primitive.initial.shape, ring.shape)
            _types_agree(out.dtype, ring.dtype, primitive.initial.dtype)
            _require(out.at(0, 0).is_contiguous, "its runs are not contiguous")
            end = primitive.first + (runs - 1) * primitive.spacing + count
            _require(primitive.first >= 0 and end <= ring.shape[0], "a run leaves the ring")
        case p.GatherHistory(ring=ring, block=block, positions=positions):
            _shapes_agree(out.shape, (*positions.shape, ring.shape[1]))
            _types_agree(out.dtype, ring.dtype, block.dtype, primitive.initial.dtype)
            _require(positions.dtype == np.int32, "its positions are not int32")
            _require(all(x.is_contiguous for x in (out, block, positions)), "it has gaps")
        case p.AppendHistory(ring=ring, block=block):
            _shapes_agree(block.shape[1:], ring.shape[1:])
            _types_agree(block.dtype, ring.dtype)
            _require(block.is_contiguous, "its block is not contiguous")
            _require(ring.buffer.role == "history", "its ring is not in the history")
        case p.CheckRange():
            _require(primitive.values.dtype.kind in "iub", "its values are not integers")
        case _:
            raise InvalidProgramError("the checker doesn't know this primitive")

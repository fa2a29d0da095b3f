"""The fusion pass, which merges primitives so that fewer tensors are stored and read back.

It removes dead code, inlines maps into their readers, attaches maps to kernels as epilogues, fuses
attention and eliminates copies. Every element is still computed by the same operations.
"""

from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import replace

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.few_queries import reads_in_place
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import INT32, Buffer, View
from glowbridge.options import BuildOptions

# This limit on an expression keeps fusion's time linear, and a fused loop within the registers.
_MAX_NODES = 64
_MAPS_TO_REQUANTIZE = 2  # One corrects for zero points, and one scales.


def fuse(program: Program, options: BuildOptions) -> list[p.Primitive]:
    return _fuse_block(program.primitives, set(), options)


def _fuse_block(
    primitives: list[p.Primitive], results: Set[Buffer], options: BuildOptions
) -> list[p.Primitive]:
    """Fuse one block. Nothing moves into or out of it, and its `results` stay in their buffers."""
    for control in primitives:
        for block in control.blocks if isinstance(control, p.ControlFlow) else ():
            block_results = {view.buffer for view in block.results}
            block.primitives = _fuse_block(block.primitives, block_results, options)
    primitives = remove_dead(primitives, results)
    # Int32 sums are four times the size of their 8-bit results, so they get their epilogues first.
    for _ in range(_MAPS_TO_REQUANTIZE):
        primitives = _attach_epilogues(primitives, _stores_sums)
    primitives = _inline_maps(primitives)
    primitives = _attach_epilogues(primitives, lambda producer: not isinstance(producer, p.Map))
    return _eliminate_copies(_fuse_attention(primitives, options), results)


def remove_dead(primitives: list[p.Primitive], results: Set[Buffer]) -> list[p.Primitive]:
    needed = set(results)
    kept = []
    for primitive in reversed(primitives):
        written = [view.buffer for view in primitive.writes()]
        if not written or any(b in needed or b.role != "activation" for b in written):
            needed.update(view.buffer for view in primitive.reads())
            kept.append(primitive)
    return kept[::-1]


class _Readers:
    """An index of the primitives that read each buffer, which is updated as they merge."""

    def __init__(self, primitives: list[p.Primitive]) -> None:
        self._of: defaultdict[Buffer, set[p.Primitive]] = defaultdict(set)
        for primitive in primitives:
            for view in primitive.reads():
                self._of[view.buffer].add(primitive)

    def sole_consumer(self, producer: p.Producer | p.Softmax) -> p.Primitive | None:
        """Return the only reader of the activation that `producer` fills, if it has just one."""
        out = producer.out
        readers = self._of[out.buffer]
        is_temporary = out.buffer.role == "activation" and out.covers_buffer
        return next(iter(readers)) if is_temporary and len(readers) == 1 else None

    def transfer(self, absorbed: p.Primitive, survivor: p.Primitive) -> None:
        for view in absorbed.reads():
            self._of[view.buffer].discard(absorbed)
            self._of[view.buffer].add(survivor)


def _inline_maps(primitives: list[p.Primitive]) -> list[p.Primitive]:
    """Compute each Map inside the Map or Reduce that reads it, where that pays."""
    readers = _Readers(primitives)
    absorbed: set[p.Primitive] = set()
    # This goes backward, so that the branches of x * sigmoid(x) have merged before x is reached.
    for producer in reversed(primitives):
        if not isinstance(producer, p.Map):
            continue
        consumer = readers.sole_consumer(producer)
        if isinstance(consumer, p.Map) and _would_split_attention(producer, consumer, readers):
            continue
        if isinstance(consumer, p.Map) and (expr := _inlined(producer, consumer.expr)):
            consumer.expr = expr
        elif isinstance(consumer, p.Reduce) and (expr := _inlined(producer, consumer.term)):
            consumer.term = expr
        else:
            continue
        consumer.layers = _layer_names(producer, consumer)
        readers.transfer(producer, consumer)
        absorbed.add(producer)
    return [primitive for primitive in primitives if primitive not in absorbed]


def _would_split_attention(mask: p.Map, scores: p.Map, readers: _Readers) -> bool:
    """Return whether a mask made from integers would keep `scores` out of the attention kernel."""
    is_matrix = mask.out.rank >= 2 and mask.out.shape[-2] != 1
    is_softmax = isinstance(readers.sole_consumer(scores), p.Softmax)
    return is_matrix and is_softmax and not e.is_vectorizable(mask.expr, [mask.out.rank - 1])


def _inlined(producer: p.Map, expr: e.Expr) -> e.Expr | None:
    """Return `expr` with `producer` inlined, or None if that is impossible or slower."""
    uses = [node for node in e.loads(expr) if node.view.buffer is producer.out.buffer]
    views = {node.view for node in uses}
    # A broadcast or repeated read would evaluate each element several times. That is accepted only
    # if the producer is a plain load or a literal.
    recomputes = sum(view.size for view in views) > producer.out.size
    if (
        any(node.offset for node in uses)
        or (recomputes and producer.expr.children)
        or len(e.walk(expr)) + len(views) * len(e.walk(producer.expr)) > _MAX_NODES
        or _would_devectorize(producer.expr, expr)
        or _would_devectorize(expr, producer.expr)
    ):
        return None
    bodies = {}
    for view in views:
        moved = reindex([node.view for node in e.loads(producer.expr)], producer.out, view)
        if moved is None:
            return None
        bodies[view] = e.replace_views(producer.expr, moved.__getitem__)
    return e.replace_loads(expr, lambda node: bodies.get(node.view, node))


def _would_devectorize(costly: e.Expr, other: e.Expr) -> bool:
    """Return whether integers in `other` could stop `costly` from being vectorized."""
    axes = range(max((node.view.rank for node in e.loads(other)), default=0))
    return e.cost(costly) >= e.COSTLY and not e.is_vectorizable(other, axes)


def reindex(views: list[View], whole: View, other: View) -> dict[View, View] | None:
    """Map `views`, which are indexed like `whole`, to the indexing of `other`.

    `other` is another view of `whole`'s buffer. The result is None if strides can't express one.
    """
    moved = {view: view.permute(whole.memory_order).compose(other) for view in views}
    found = {view: new for view, new in moved.items() if new is not None}
    return found if len(found) == len(moved) else None


def _stores_sums(producer: p.Producer) -> bool:
    return isinstance(producer, p.IntegerConvolution) and producer.out.dtype == INT32


def _attach_epilogues(
    primitives: list[p.Primitive], accepts: Callable[[p.Producer], bool]
) -> list[p.Primitive]:
    """Apply each Map to a kernel's results while they are still in registers."""
    readers = _Readers(primitives)
    # The merged primitive runs where the map did, since only then are the map's operands ready.
    replacement: dict[p.Primitive, p.Primitive | None] = {}
    for producer in reversed(primitives):
        if not isinstance(producer, p.Producer) or not accepts(producer):
            continue
        consumer = readers.sole_consumer(producer)
        if isinstance(consumer, p.Map) and _attach(producer, consumer):
            readers.transfer(consumer, producer)
            replacement[consumer], replacement[producer] = producer, None
    return [each for primitive in primitives if (each := replacement.get(primitive, primitive))]


def _attach(producer: p.Producer, consumer: p.Map) -> bool:
    """Make `consumer` the epilogue of `producer` if possible, and return whether it was."""
    uses = [node for node in e.loads(consumer.expr) if node.view.buffer is producer.out.buffer]
    whole = uses[0].view
    if not whole.covers_buffer or any(node.offset or node.view != whole for node in uses):
        return False
    moved = reindex([consumer.out, *consumer.reads()], whole, producer.out)
    if moved is None:
        return False
    expr = e.replace_loads(
        consumer.expr,
        lambda node: producer.expr if node.view == whole else replace(node, view=moved[node.view]),
    )
    if not isinstance(producer, p.Reduce) and not e.is_vectorizable(expr, [producer.out.rank - 1]):
        return False
    producer.out, producer.expr = moved[consumer.out], expr
    producer.layers = _layer_names(producer, consumer)
    return True


def _fuse_attention(primitives: list[p.Primitive], options: BuildOptions) -> list[p.Primitive]:
    """Fuse MatMul, Softmax and MatMul, so that the scores are never stored whole."""
    readers = _Readers(primitives)
    replacement: dict[p.Primitive, p.Primitive | None] = {}
    for first in primitives:
        if not isinstance(first, p.MatMul) or first in replacement:
            continue
        softmax = readers.sole_consumer(first)
        if not isinstance(softmax, p.Softmax):
            continue
        second = readers.sole_consumer(softmax)
        fused = _attention(first, softmax, second) if isinstance(second, p.MatMul) else None
        # One row has few scores to store, so it gains only from the kernel that reads in place.
        if (
            second
            and fused
            and (
                first.out.shape[-2] != 1
                or reads_in_place(fused, options.target, options.optimize == "speed")
            )
        ):
            replacement.update({first: None, softmax: None, second: fused})
    return [each for primitive in primitives if (each := replacement.get(primitive, primitive))]


def _attention(first: p.MatMul, softmax: p.Softmax, second: p.MatMul) -> p.Attention | None:
    scores, probabilities = first.out, second.a
    layouts_match = (
        scores.is_row_major
        and softmax.x.shape[-1] == scores.shape[-1]
        and softmax.x.size == scores.size
        and probabilities == View.dense(softmax.out.buffer, scores.shape)
        and sum(view.buffer is probabilities.buffer for view in second.reads()) == 1
    )
    # A matrix that the whole batch shares does better as one tall product.
    batch = range(scores.rank - 2)
    shared = any(b.runs(batch) and b.pitch(batch) == 0 for b in (first.b, second.b))
    if not layouts_match or shared:
        return None
    layers = _layer_names(first, softmax, second)
    return p.Attention(
        second.out, first.a, first.b, first.expr, second.b, expr=second.expr, layers=layers
    )


def _layer_names(*primitives: p.Primitive) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for primitive in primitives for name in primitive.layers))


def _eliminate_copies(primitives: list[p.Primitive], results: Set[Buffer]) -> list[p.Primitive]:
    """Write an activation directly into the concatenation or output that it is copied to."""
    moved_to: dict[Buffer, View] = {}
    own = {view.buffer for primitive in primitives for view in primitive.writes()} - results

    def relocated(view: View) -> View:
        while target := moved_to.get(view.buffer):
            view = replace(view, buffer=target.buffer, offset=target.offset + view.offset)
        return view

    kept = []
    for copy in primitives:
        if isinstance(copy, p.Map) and isinstance(copy.expr, e.Load) and copy.expr.offset is None:
            source, destination = relocated(copy.expr.view), relocated(copy.out)
            if (
                source.buffer.role == "activation"
                and source.buffer in own
                and source.covers_buffer
                and destination.permute(source.memory_order).is_row_major
            ):
                moved_to[source.buffer] = destination
                continue
        kept.append(copy)
    for primitive in kept:
        primitive.replace_views(relocated)
    return kept

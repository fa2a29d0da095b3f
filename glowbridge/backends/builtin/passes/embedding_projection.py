"""The pass that folds an embedding lookup into the recurrent layer that reads it.

The scheduler then multiplies the whole table by the input weights at compile time, and the layer
looks up its projected input. That table is larger than the embedding, so this is only done for
`--optimize speed`.
"""

from dataclasses import replace

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.builder import Builder, allocate
from glowbridge.backends.builtin.ir.primitives import Map, Primitive, Recurrent
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import INT32, View
from glowbridge.backends.builtin.passes.fusion import reindex
from glowbridge.options import BuildOptions

_MAX_TABLE = 1 << 21  # floats, for one direction of one layer


def precompute_projections(program: Program, options: BuildOptions) -> list[Primitive]:
    """Rewrite the recurrent layers. Fusion later removes the lookups that are left unread."""
    if options.optimize != "speed":
        return program.primitives
    maps, build = program.maps_by_result(), Builder()
    for primitive in program.primitives:
        if isinstance(primitive, Recurrent) and primitive.x.buffer in maps:
            build.layers = primitive.layers
            primitive = _with_embedding(build, primitive, maps[primitive.x.buffer]) or primitive
        build.primitives.append(primitive)
    return build.primitives


def _with_embedding(build: Builder, layer: Recurrent, gather: Map) -> Recurrent | None:
    """Return `layer` reading row numbers, if `gather` reads whole rows and the table pays."""
    x, weights, inputs = layer.x, layer.input_weights, layer.x.shape[-1]
    match gather.expr:
        case e.Load(
            view=first, offset=e.Apply(operands=(index, e.Literal(value=pitch))) as offset
        ) if offset.operation is e.MULTIPLY and pitch == inputs:
            moved = reindex([node.view for node in e.loads(gather.expr)], gather.out, x)
        case _:
            return None
    if moved is None or moved[first] != View(first.buffer, x.shape, (0, 0, 1)):
        return None
    index, rows = e.replace_views(index, moved.__getitem__), first.buffer.size // inputs
    floats = all(view.is_constant and not view.buffer.narrow_parts for view in (first, weights))
    # The table may hold one float for each multiply-add that it saves in a run.
    is_profitable = rows <= x.size and rows * layer.bias.size <= _MAX_TABLE
    if not (floats and is_profitable) or e.varying(index, [2]):
        return None
    positions = allocate((*x.shape[:2], 1), INT32)
    build.store(positions, e.replace_views(index, lambda view: view.narrow(2, 0, 1)))
    return replace(layer, x=positions, embedding=View.dense(first.buffer, (rows, inputs)))

"""The pass that folds an embedding lookup into the recurrent layer that reads it.

For speed, the scheduler then multiplies the whole table by the input weights at compile time, and
the layer looks up its projected input. That table is larger than the embedding, so this is only
done where the flash rule accepts it. For size, the layer multiplies each row where it lies, so the
sequence of embeddings takes no RAM.
"""

from collections import Counter
from dataclasses import replace

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.builder import Builder, allocate
from glowbridge.backends.builtin.ir.flash_rule import multiply_add_cycles, worthwhile
from glowbridge.backends.builtin.ir.primitives import Map, Primitive, Recurrent
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import INT32, View
from glowbridge.backends.builtin.passes.fusion import reindex
from glowbridge.bundle.plan import Tradeoff
from glowbridge.options import BuildOptions
from glowbridge.targets import Target


def precompute_projections(program: Program, options: BuildOptions) -> list[Primitive]:
    """Rewrite the recurrent layers. Fusion later removes the lookups that are left unread."""
    maps = program.maps_by_result()
    parts: Counter[tuple[str, ...]] = Counter()
    rewrites: dict[Primitive, tuple[Tradeoff, list[Primitive]]] = {}
    kept: dict[Primitive, list[Primitive]] = {}
    for layer in program.primitives:
        if not (isinstance(layer, Recurrent) and layer.x.buffer in maps):
            continue
        build = Builder()
        build.layers = layer.layers
        rewritten = _with_embedding(build, layer, maps[layer.x.buffer])
        if rewritten and options.optimize == "size":
            kept[layer] = [*build.primitives, rewritten]
        elif rewritten:
            rewritten.tradeoff = _tradeoff(rewritten, parts[layer.layers], options.target)
            rewrites[layer] = rewritten.tradeoff, [*build.primitives, rewritten]
            parts[layer.layers] += 1
    accepted = worthwhile((offer for offer, _ in rewrites.values()), program, options)
    kept |= {layer: new for layer, (offer, new) in rewrites.items() if offer.key in accepted}
    return [new for old in program.primitives for new in kept.get(old, [old])]


def _tradeoff(layer: Recurrent, part: int, target: Target) -> Tradeoff:
    assert layer.embedding
    (rows, inputs), width = layer.embedding.shape, layer.bias.size
    return Tradeoff(
        kind="look-up table",
        layers=layer.layers,
        part=part,
        extra_bytes=4 * max(rows - inputs, 0) * width,  # The table replaces the input weights.
        saved_cycles=round(multiply_add_cycles(int(layer.x.size) * inputs * width, target)),
    )


def _with_embedding(build: Builder, layer: Recurrent, gather: Map) -> Recurrent | None:
    """Return `layer` reading row numbers, if `gather` reads whole rows of a constant."""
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
    if not floats or e.varying(index, [2]):
        return None
    positions = allocate((*x.shape[:2], 1), INT32)
    build.store(positions, e.replace_views(index, lambda view: view.narrow(2, 0, 1)))
    return replace(layer, x=positions, embedding=View.dense(first.buffer, (rows, inputs)))

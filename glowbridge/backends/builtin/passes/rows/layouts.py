"""Stores a convolution's input by rows where it was stored by channels, so that it can be cut.

Element-wise work on a channels-first input, such as normalizing or quantizing an image, keeps that
layout. A row of its result is then spread over the whole buffer.
"""

from collections import defaultdict
from dataclasses import replace

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.primitives import Primitive
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.backends.builtin.passes.rows.layers import Windowed


def with_channels_last(program: Program) -> Program:
    """Return the program with new primitives in place of those that change."""
    readers: defaultdict[Buffer, list[Primitive]] = defaultdict(list)
    for primitive in program.primitives:
        for view in primitive.reads():
            readers[view.buffer].append(primitive)
    changed: dict[Primitive, Primitive] = {}
    for buffer, writer in program.maps_by_result().items():
        layers = [x for x in readers[buffer] if isinstance(x, Windowed) and x.x.buffer is buffer]
        if not layers or len(layers) < len(readers[buffer]) or buffer.role != "activation":
            continue
        x = layers[0].x
        if not (x.is_static and x.covers_buffer) or x.is_row_major:
            continue
        new = allocate(x.shape, x.dtype)
        out = new.permute(x.memory_order).compose(writer.out)
        if out and all(layer.x == x for layer in layers) and len(set(layers)) == len(layers):
            changed[writer] = replace(writer, out=out)
            changed |= {layer: replace(layer, x=new) for layer in layers}
    return replace(program, primitives=[changed.get(each, each) for each in program.primitives])

"""The pass that gives the neighbours of each BlockMatMul the form that its kernel needs.

Its input is quantized straight to the type of the target's dot product, and an embedding that is
tied to it is read from the same packed weights.
"""

from dataclasses import replace

from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.isa.dot_products import block_dot_product
from glowbridge.options import BuildOptions


def prepare_block_products(program: Program, options: BuildOptions) -> list[p.Primitive]:
    quantizers = {x.levels: x for x in program.primitives if isinstance(x, p.QuantizeBlocks)}
    blocks = {x.weights: x.block for x in program.primitives if isinstance(x, p.BlockMatMul)}
    widened: dict[View, p.QuantizeBlocks] = {}
    result: list[p.Primitive] = []
    for primitive in program.primitives:
        if (
            isinstance(primitive, p.Lookup)
            and (weights := primitive.table.move_axis(0, 1)) in blocks
        ):
            operands = primitive.out, weights, primitive.indices, blocks[weights]
            result.append(p.GatherColumns(*operands, expr=primitive.expr, layers=primitive.layers))
            continue
        if isinstance(primitive, p.BlockMatMul):
            bits = primitive.weights.buffer.narrow_bits
            dtype = block_dot_product(options.target, bits, primitive.block).input
            # The first quantizer is removed as dead code, unless something else reads it.
            if dtype != primitive.levels.dtype and (source := quantizers.get(primitive.levels)):
                if source.levels not in widened:
                    levels = allocate(source.levels.shape, dtype)
                    scales, sums = (
                        allocate(x.shape, x.dtype) for x in (source.scales, source.sums)
                    )
                    widened[source.levels] = replace(
                        source, levels=levels, scales=scales, sums=sums
                    )
                    result.append(widened[source.levels])
                primitive.levels, primitive.scales, primitive.sums = widened[source.levels].writes()
        result.append(primitive)
    return result

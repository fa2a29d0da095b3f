"""Lets a product read a masked operand where it lies, and skip what the mask turns to zero.

Attention over a cache then costs what the cache's length does, whatever its capacity.
"""

from glowbridge.backends.builtin.ir.expressions import Apply, Literal, Load
from glowbridge.backends.builtin.ir.functions import WHERE
from glowbridge.backends.builtin.ir.primitives import Map, MaskedMatMul, MatMul, Primitive


def fuse_masked_matmuls(primitives: list[Primitive]) -> list[Primitive]:
    """This comes before fusion, which drops the maps that nothing reads any more."""
    maps = {p.out.buffer: p for p in primitives if isinstance(p, Map) and p.out.covers_buffer}

    def skipping(primitive: Primitive) -> Primitive | None:
        if isinstance(primitive, MatMul) and primitive.b.buffer in maps:
            return _merged(primitive, maps[primitive.b.buffer])
        return None

    return [skipping(primitive) or primitive for primitive in primitives]


def _merged(product: MatMul, masking: Map) -> MaskedMatMul | None:
    match masking.expr:
        case Apply(
            operation=operation,
            operands=(Load(offset=None) as test, Load(offset=None) as kept, Literal(value=0)),
        ) if operation is WHERE:
            order = masking.out.memory_order
            mask, b = (x.view.permute(order).compose(product.b) for x in (test, kept))
        case _:
            return None
    if mask is None or b is None:
        return None
    for masked, along in ((-1, -2), (-2, -1)):
        others = mask.at(masked, 0)
        if others.footprint == 1 and mask.strides[masked] == b.strides[along] == 1:
            layers = product.layers
            return MaskedMatMul(product.out, product.a, b, mask, masked == -1, layers=layers)
    return None

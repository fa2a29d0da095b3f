"""The pass that fuses `Where(mask, b, 0)` into the matrix product that reads it.

The kernel then reads `b` in place and skips what is masked. So attention over a key-value cache
takes time in proportion to the cache's length, and not its capacity.
"""

from glowbridge.backends.builtin.ir.expressions import Apply, Literal, Load
from glowbridge.backends.builtin.ir.functions import WHERE
from glowbridge.backends.builtin.ir.primitives import Map, MaskedMatMul, MatMul, Primitive
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.options import BuildOptions


def fuse_masked_matmuls(program: Program, _options: BuildOptions) -> list[Primitive]:
    """Rewrite the products. Fusion later removes the maps that are left unread."""
    maps = program.maps_by_result()
    return [_as_masked(primitive, maps) or primitive for primitive in program.primitives]


def _as_masked(product: Primitive, maps: dict[Buffer, Map]) -> MaskedMatMul | None:
    if not (isinstance(product, MatMul) and (masking := maps.get(product.b.buffer))):
        return None
    match masking.expr:
        case Apply(
            operation=operation,
            operands=(Load(offset=None) as test, Load(offset=None) as kept, Literal(value=0)),
        ) if operation is WHERE:
            order = masking.out.memory_order
            mask, b = (x.view.permute(order).compose(product.b) for x in (test, kept))
        case _:
            return None
    if mask is None or b is None or not product.out.is_static or not b.is_static:
        return None
    for masked, along in ((-1, -2), (-2, -1)):
        others = mask.at(masked, 0)
        if others.footprint == 1 and mask.strides[masked] == b.strides[along] == 1:
            layers = product.layers
            return MaskedMatMul(product.out, product.a, b, mask, masked == -1, layers=layers)
    return None

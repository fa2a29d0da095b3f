"""The pass that fuses a convolution, a depthwise one and a pointwise one into one primitive.

That is MobileNet's inverted residual block. Its kernel keeps the two large tensors in the middle in
the caches, a few lines at a time, so this is done where they would not fit whole.
"""

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.graph.windows import Window
from glowbridge.options import BuildOptions
from glowbridge.targets import Target

_MIN_BYTES = 256 << 10  # A smaller expanded tensor is read as quickly from the L2 cache.
_MIN_SIDE = 12  # Tiles run along the lines, and tasks divide them.
_MAX_TAPS = 7  # The kernel unrolls a line of the depthwise window.
# An expansion whose window has more inputs may be faster by Winograd's method.
_MAX_WINDOW_DEPTH = 32


def fuse_inverted_residuals(program: Program, options: BuildOptions) -> list[p.Primitive]:
    if not options.optimize == options.target.optimize == "speed":
        return program.primitives
    single_use = program.single_use_buffers()
    producers = {
        each.out: each
        for each in program.primitives
        if isinstance(each, p.Producer) and each.out.buffer in single_use and each.out.covers_buffer
    }
    # A block runs where its last layer did, and by then these may have been updated in place.
    updated = {buffer.alias_of for buffer in program.outputs}
    replacements: dict[p.Primitive, list[p.Primitive]] = {}
    for last in program.primitives:
        middle = producers.get(last.a) if isinstance(last, p.MatMul) else None
        if not (isinstance(last, p.MatMul) and isinstance(middle, p.Channelwise)):
            continue
        first = producers.get(middle.x)
        if isinstance(first, p.MatMul | p.Convolution) and first not in replacements:
            block = _fused(first, middle, last, options.target)
            if block and updated.isdisjoint(view.buffer for view in block.reads()):
                replacements |= {first: [], middle: [], last: [block]}
    return [new for old in program.primitives for new in replacements.get(old, [old])]


def _fused(
    expansion: p.MatMul | p.Convolution,
    depthwise: p.Channelwise,
    projection: p.MatMul,
    target: Target,
) -> p.InvertedResidual | None:
    layers, wide = (expansion, depthwise, projection), expansion.out
    if not (depthwise.weights and wide.rank == 4 and wide.shape[0] == 1):
        return None
    if not all(view.is_static for layer in layers for view in (*layer.reads(), layer.out)):
        return None
    windows: tuple[Window, ...]
    if isinstance(expansion, p.MatMul):
        x, weights, windows = expansion.a, _pointwise(expansion), (Window(), Window())
    elif expansion.groups == 1 and expansion.weights.at(-1, 0).size <= _MAX_WINDOW_DEPTH:
        x, weights, windows = expansion.x, expansion.weights, expansion.windows
    else:
        return None
    projecting = _pointwise(projection)
    if not (weights and projecting and all(map(_is_float_constant, (weights, projecting)))):
        return None
    suits_kernel = (
        wide.dtype == depthwise.out.dtype == FLOAT
        and wide.shape[-1] % target.lanes == 0
        and depthwise.windows[-1].taps <= _MAX_TAPS
        and min(depthwise.out.shape[1:3]) >= _MIN_SIDE
        and all(window.pad >= 0 for window in depthwise.windows)
        and e.cost(depthwise.expr) < e.COSTLY
        and not any(layer.flush_denormals for layer in layers)
    )
    if not suits_kernel or wide.buffer.nbytes < _MIN_BYTES:
        return None
    return p.InvertedResidual(
        projection.out,
        x,
        weights,
        windows,
        wide.shape,
        expansion.expr,
        depthwise.weights,
        depthwise.windows,
        depthwise.expr,
        projecting,
        expr=projection.expr,
        layers=tuple(dict.fromkeys(name for layer in layers for name in layer.layers)),
    )


def _pointwise(product: p.MatMul) -> View | None:
    """Return its weights as those of a 1x1 convolution, if all pixels share them."""
    b = product.b
    return b.narrow(1, 0, 1) if b.rank == 4 and b.pitch(range(2)) == 0 else None


def _is_float_constant(weights: View) -> bool:
    """Narrow weights are left to the kernels that keep them narrow."""
    return weights.is_constant and not weights.is_narrow

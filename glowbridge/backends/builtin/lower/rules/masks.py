"""Lowering rules for Trilu, EyeLike and OneHot, which choose each element by its position."""

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.expressions import Expr, Literal, load
from glowbridge.backends.builtin.ir.views import INT64, Shape, View
from glowbridge.backends.builtin.lower.rules.gather import iota
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule


def _diagonal(shape: Shape) -> Expr:
    """Return how far above the main diagonal each element of the last two axes lies."""
    return f.cast(iota(shape[-1], 1, 2) - iota(shape[-2], 0, 2), INT64)


@rule("Trilu", lengths=True)
def _triangle(layer: Layer) -> View:
    x, given = layer.input(0), layer.optional_input(1)
    if given and given.size != 1:
        raise invalid_layer(f"its k has the shape {given.shape}")
    k, diagonal = load(given.permute(())) if given else Literal(INT64, 0), _diagonal(x.shape)
    low, high = (k, diagonal) if layer.attribute("upper", 1) else (diagonal, k)
    return layer.map(f.WHERE(f.LESS_OR_EQUAL(low, high), load(x), 0))


@rule("EyeLike", lengths=True)
def _eye(layer: Layer) -> View:
    return layer.map(f.cast(f.EQUAL(_diagonal(layer.shape), layer.attribute("k", 0)), layer.dtype))


@rule("OneHot", lengths=True)
def _one_hot(layer: Layer) -> View:
    rank, values = len(layer.shape), layer.input(2)
    axis = layer.attribute("axis", -1) % rank
    depth = layer.shape[axis]
    index = f.cast(load(layer.input(0).insert_axis(axis)), INT64)
    if layer.input(0).dtype.kind != "u":
        index = f.WHERE(f.LESS(index, 0), index + depth, index)
    is_hot = f.EQUAL(index, f.cast(iota(depth, axis, rank), INT64))
    return layer.map(f.WHERE(is_hot, load(values.at(0, 1)), load(values.at(0, 0))))

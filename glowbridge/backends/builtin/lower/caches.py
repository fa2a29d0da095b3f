"""Updates a cache in place: its output lies where its input does, and gets only the new entry."""

from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.primitives import CheckRange
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.lower.rules.gather import locate_elements
from glowbridge.backends.builtin.lower.rules.layer import Layer
from glowbridge.backends.builtin.lower.rules.scatter import scatter
from glowbridge.bundle.compiled import Status


def check_capacity(build: Builder, length: View, capacity: int) -> None:
    build.layers = (str(length.buffer.name),)
    build.emit(CheckRange(length, 0, capacity - 1, Status.CAPACITY_EXCEEDED))


def append_to_cache(layer: Layer, out: View) -> View:
    """Lower the ScatterElements that gives a cache's output, `out`."""
    build, (cache, index, entry) = layer.build, layer.inputs
    out.buffer.alias_of = cache.buffer
    where = locate_elements(layer, out, index)
    return scatter(build, out, None, lambda _: where, load(entry))

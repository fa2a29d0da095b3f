"""Lowers the update of a decoder's key-value cache so that it runs in place.

The cache's output shares its input's memory, and only the new entries are written.
"""

from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.primitives import CheckRange
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.lower.rules.gather import locate_elements
from glowbridge.backends.builtin.lower.rules.layer import Layer
from glowbridge.backends.builtin.lower.rules.scatter import scatter
from glowbridge.bundle.compiled import Status
from glowbridge.graph.network import Cache


def check_capacity(build: Builder, length: View, cache: Cache) -> None:
    """Emit the check that ends the run if the cache has no room for the new entries."""
    build.layers = (str(length.buffer.name),)
    build.emit(CheckRange(length, 0, cache.capacity - cache.count, Status.CAPACITY_EXCEEDED))


def append_to_cache(layer: Layer, out: View) -> View:
    """Lower the ScatterElements whose result is the cache's output, `out`."""
    build, (cache, index, entry) = layer.build, layer.inputs
    out.buffer.alias_of = cache.buffer
    where = locate_elements(layer, out, index)
    return scatter(build, out, None, lambda _: where, load(entry))

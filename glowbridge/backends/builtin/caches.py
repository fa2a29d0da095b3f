"""Updates a cache in place: its output lies where its input does, and gets only the new entry."""

from glowbridge.backends.builtin.builder import Builder
from glowbridge.backends.builtin.expressions import load
from glowbridge.backends.builtin.primitives import CheckRange
from glowbridge.backends.builtin.rules import Layer
from glowbridge.backends.builtin.rules.gather import locate_elements
from glowbridge.backends.builtin.rules.scatter import scatter
from glowbridge.backends.builtin.views import View
from glowbridge.bundle.compiled import Status


def require_room(build: Builder, length: View, capacity: int) -> None:
    build.layers = (str(length.buffer.name),)
    build.emit(CheckRange(length, 0, capacity - 1, Status.CAPACITY_EXCEEDED))


def append(layer: Layer, out: View) -> View:
    """Lower the ScatterElements that gives a cache's output, `out`."""
    build, (cache, index, entry) = layer.build, layer.inputs
    out.buffer.shares = cache.buffer
    where = locate_elements(layer, out, index)
    return scatter(build, out, None, lambda _: where, load(entry))

"""A whole network in the IR: what lowering produces and each pass rewrites."""

from collections import Counter
from dataclasses import dataclass, field

from glowbridge.backends.builtin.ir.primitives import Map, Primitive
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.bundle.compiled import FloatLayer
from glowbridge.graph.network import Network


@dataclass(frozen=True)
class Program:
    primitives: list[Primitive]  # in the order in which they run
    inputs: list[Buffer]
    outputs: list[Buffer]
    network: Network  # what it was lowered from, which knows its states and time axes
    float_layers: tuple[FloatLayer, ...]  # the layers of a quantized model that stay in float
    lengths: dict[int, Buffer] = field(default_factory=dict)  # the int32 that holds each extent

    def single_use_buffers(self) -> set[Buffer]:
        """Return the activations that only one operand of one primitive reads."""
        reads = Counter(view.buffer for primitive in self.primitives for view in primitive.reads())
        return {b for b, count in reads.items() if count == 1 and b.role == "activation"}

    def maps_by_result(self) -> dict[Buffer, Map]:
        """Return, for each buffer that a single Map fills, that Map."""
        maps = (p for p in self.primitives if isinstance(p, Map))
        return {p.out.buffer: p for p in maps if p.out.covers_buffer}

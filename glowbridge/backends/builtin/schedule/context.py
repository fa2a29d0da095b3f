"""What every scheduler works with."""

from collections.abc import Hashable

from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.calls import Functor
from glowbridge.backends.builtin.ir.primitives import Producer
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.functors import Space, functor
from glowbridge.options import BuildOptions


class Context:
    def __init__(self, options: BuildOptions, any_length: bool) -> None:
        self.any_length = any_length  # whether the caller says how many steps to take
        self.target = options.target
        # Whether each layer gets kernels of its own, or shares those of a few general forms.
        self.for_speed = options.optimize == "speed"
        self.build = Builder()  # for copies that have to run before the kernel
        self.packed: dict[Hashable, View] = {}  # weights that several layers share are packed once
        self.prepared: dict[Hashable, object] = {}  # likewise, what is more than one view

    def epilogue(self, primitive: Producer) -> Functor:
        """For a kernel whose columns are the last axis of its result."""
        last = primitive.out.rank - 1
        space = Space(range(last), [last], vectorized=True)
        return functor(primitive.expr, primitive.out, space, static=self.for_speed)

"""The loop that runs a chain of layers depth first, a band of rows at a time.

Its stages are ordinary primitives of a fixed shape, so every kernel can run in it. Only their
pointers change from one step to the next. `passes/rows/` builds these loops.
"""

from dataclasses import dataclass, field

from glowbridge.backends.builtin.ir.calls import Steps
from glowbridge.backends.builtin.ir.primitives import ControlFlow, Primitive
from glowbridge.backends.builtin.ir.views import Buffer, View


@dataclass(eq=False)
class SlideRows(Primitive):
    """Moves the rows that a line buffer still needs to its start. Both views are contiguous."""

    out: View = field(metadata={"written": True})
    kept: View


@dataclass(eq=False)
class RowLoop(ControlFlow):
    """In each step, runs the blocks that are due, in order. Each block holds one primitive.

    A layer has one block for its inner bands, and one for each band that an edge cuts or pads.
    """

    steps: tuple[Steps, ...]  # when each block runs
    carried: tuple[Buffer, ...]  # those that hold values from one step to the next

    def stages(self) -> list[tuple[Primitive, Steps]]:
        return list(zip(self.inner(), self.steps, strict=True))

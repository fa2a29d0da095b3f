"""The records of a step network, which computes a whole-signal model block by block.

Its past comes from `glowbridge.History`, the one operator of ours. Its output is the last `size`
positions before this block along `axis`, followed by the block. After a reset, those positions hold
`fill`, or else its second input, a constant that broadcasts to them. It has no state tensors: the
back end keeps the positions itself.

With a third input, which is one bool, the second is computed at run time. It then replaces the past
in a step in which the bool is true, and is not read in any other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import onnx_ir as ir

DOMAIN = "glowbridge"
HISTORY = "History"
# The one run-time length of a step network: the block's size divided by `Stream.multiple`.
STEP_LENGTH = "multiples"


@dataclass(frozen=True)
class StreamOutput:
    """Position `p` of the joined steps is position `p - delay` of the original's output."""

    axis: int | None  # With a window, an output has no time axis, and each step gives one result.
    delay: int = 0
    # The positions that the original still has when the signal ends, and that flushing gives. It
    # equals `delay` if the model keeps a signal's length, and is 0 if the model has no padding.
    tail: int = 0


@dataclass(frozen=True)
class Stream:
    """How a step network's inputs and outputs relate to those of the whole-signal model.

    Sizes count the positions of the first input in `inputs`.
    """

    multiple: int
    block: int  # The largest block. If it equals `multiple`, the network has no run-time length.
    inputs: Mapping[str, int]  # Each streamed input's time axis, which is not negative.
    outputs: Mapping[str, StreamOutput]
    signal: int  # The length at which the whole-signal model was read, and is known to run.
    receptive_field: int  # It leaves out what recurrent layers and running sums remember.
    # This int32 input of shape [1] is 1 in a flush and otherwise 0. A flush ignores what the
    # streamed inputs hold. It is None if no layer needs to know.
    ended: str | None = None
    window: int | None = None
    # The layers whose integer form can't give the whole signal's bits in steps, with the reason.
    float_layers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class History:
    """The attributes of a `glowbridge.History` node."""

    axis: int
    size: int
    fill: float = 0.0  # For a tensor of integers, it is the stored integer.

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        given = node.attributes
        return cls(given["axis"].as_int(), given["size"].as_int(), given["fill"].as_float())

    def output_shape(self, block: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n + self.size if axis == self.axis else n for axis, n in enumerate(block))


def is_history(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, HISTORY)

"""The records that say where time is in a tensor, and what a layer does along it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from glowbridge.graph.schemas import Refusal
from glowbridge.graph.windows import Window

_OTHER_WAYS = "Add --window N to get the result for the last N positions, or change the layer"


def cannot_stream(cause: str, remedy: str = _OTHER_WAYS) -> Refusal:
    return Refusal(f"it can't stream, since {cause}", remedy)


@dataclass(frozen=True)
class Time:
    """The time axis of a tensor in the whole-signal network."""

    axis: int
    size: int  # the number of positions
    rate: Fraction  # the positions for each position of the first streamed input
    # If time is folded into another axis, such as the batch, the axis holds this many signals.
    folded: int = 1


@dataclass(frozen=True)
class Layer:
    """What a layer does along time. By default it maps each position on its own.

    The layer pads its input, slides `window` over it, makes `spread` positions of each window, and
    drops the first `skip`. The output's size decides what is padded or dropped at the end. A
    negative `window.pad` crops the input's start.
    """

    input: Time  # of the first input that has time; any others have its size and rate
    axis: int  # of the first output
    window: Window = field(default_factory=Window)
    spread: int = 1
    skip: int = 0
    mode: str = "constant"  # how it pads, in the words of ONNX's Pad
    fill: float = 0.0
    unweighted: int = 0  # The weights of so many first positions are 0, as in a Hann window.
    folded: int = 1  # of the first output
    # An average that leaves some padding out of its divisor counts this much at each end.
    counted: tuple[int, int] | None = None
    remembers: bool = False  # It is a recurrent layer or a running sum along time.
    # The inputs that don't come from the signal, but have an axis as long as it, with that axis.
    along: Mapping[int, int] = field(default_factory=dict)

    @property
    def rate(self) -> Fraction:
        return self.input.rate * self.spread / self.window.stride

    @property
    def is_pointwise(self) -> bool:
        return (self.window, self.spread, self.skip) == (Window(), 1, 0)

    @property
    def farthest_copied(self) -> int:
        """The last position that padding at the start copies, if it isn't constant."""
        return max(self.window.pad - self.unweighted, 0) if self.mode == "reflect" else 0

    def inputs_for(self, outputs: int) -> int:
        """Returns how many of the input's first positions the first `outputs` depend on."""
        stop = self.reads(self.windows(0, outputs)).stop
        return stop if self.mode == "constant" else max(stop, self.farthest_copied + 1)

    def first_reader(self, position: int) -> int:
        """Returns the first position of the output that can depend on this one of the input."""
        if self.mode != "constant" and position <= self.farthest_copied:
            return 0
        return max(-self.least_delay(-position) * self.spread - self.skip, 0)

    def windows(self, start: int, stop: int) -> range:
        """Returns the windows that make these positions of the output."""
        return range((start + self.skip) // self.spread, -(-(stop + self.skip) // self.spread))

    def reads(self, windows: range) -> range:
        """Returns the input positions that the windows cover, which may reach into the padding."""
        start = self.window.positions(windows.start).start
        return range(start, start + self.window.span(len(windows)))

    def overhang(self, outputs: int) -> int:
        """Returns how far past the input's end the first `outputs` positions read."""
        return max(self.reads(self.windows(0, outputs)).stop - self.input.size, 0)

    def least_delay(self, delay: int) -> int:
        """Returns how many windows late the layer runs, if its input is `delay` positions late."""
        return (delay - self.window.pad + self.window.span() - 1) // self.window.stride


def unchanged(time: Time) -> Layer:
    """Returns the record of a layer that works only along other axes."""
    return Layer(time, time.axis, folded=time.folded)

"""Gives a step network the interface of a stream: `step_n`, `flush`, and only the model's tensors.

The network's length, its state and the input that ends a signal stay in the mutable region, where
only the loader touches them. The loader adds words of its own after them: the number of flushes
since the reset, and for each output the number of positions that the last call gave.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from glowbridge.bundle.compiled import Compiled, aligned
from glowbridge.bundle.loader.mangling import length_names
from glowbridge.bundle.manifest import (
    LENGTH_SIZE,
    RunTimeLength,
    StreamInput,
    StreamInterface,
    StreamOutput,
    Tensor,
)
from glowbridge.graph.network import Network

# A stream's header and `Model` use these names, so no tensor gets one.
RESERVED_NAMES = ("flush", "MULTIPLE", "MAX_BLOCK", "FLUSH_STEPS", "WINDOW")


@dataclass(frozen=True)
class HiddenState:
    """A state that the loader carries and resets. All fields are in bytes."""

    input: int
    output: int
    size: int
    reset_offset: int | None


@dataclass(frozen=True)
class StreamLayout:
    """The offsets in the mutable region of what a stream keeps to itself."""

    length: int | None  # None if every block has the same size.
    ended: int | None  # None if no layer needs to know.
    flushes: int
    history: range
    states: tuple[HiddenState, ...]

    @classmethod
    def of(cls, network: Network, compiled: Compiled) -> "StreamLayout | None":
        if network.stream is None:
            return None
        given = {length.extent for length in network.lengths}
        values = compiled.state.reset_values if compiled.state else {}
        return cls(
            length=next((slot.offset for slot in compiled.lengths if slot.extent in given), None),
            ended=compiled.input_offsets.get(str(network.stream.ended)),
            flushes=aligned(compiled.mutable_size, LENGTH_SIZE),
            history=compiled.history,
            states=tuple(
                HiddenState(
                    compiled.input_offsets[state.input],
                    compiled.output_offsets[state.output],
                    state.reset.nbytes,
                    values[state.input].constant_offset if state.input in values else None,
                )
                for state in network.states
            ),
        )

    @property
    def history_size(self) -> int:
        return len(self.history) + sum(state.size for state in self.states)

    def end(self, lengths: Sequence[RunTimeLength]) -> int:
        return self.flushes + LENGTH_SIZE * (1 + len(lengths))


def hidden_tensors(network: Network) -> set[str]:
    """Name the inputs and outputs that are a stream's own. Other networks have none."""
    if network.stream is None:
        return set()
    states = {name for state in network.states for name in (state.input, state.output)}
    return states | {*filter(None, [network.stream.ended])}


def stream_interface(network: Network) -> StreamInterface | None:
    if (stream := network.stream) is None:
        return None
    return StreamInterface(
        multiple=stream.multiple,
        inputs={name: StreamInput(axis=axis) for name, axis in stream.inputs.items()},
        outputs={
            name: StreamOutput(
                axis=x.axis, delay=x.delay, tail=None if x.tail == x.delay else x.tail
            )
            for name, x in stream.outputs.items()
        },
        window=stream.window,
    )


def with_output_lengths(
    outputs: Sequence[Tensor],
    axes: Mapping[str, int],
    layout: StreamLayout,
    bundle: str,
    tensors: Sequence[str],
) -> tuple[tuple[Tensor, ...], tuple[RunTimeLength, ...]]:
    """Give each output's time axis a length, named after it. `tensors` keep their own C names."""
    timed = [tensor for tensor in outputs if tensor.name in axes]
    names = length_names(bundle, tensors, [tensor.name for tensor in timed])
    lengths = tuple(
        RunTimeLength(
            name=tensor.name,
            low=0,
            high=tensor.shape[axes[tensor.name]],
            offset=layout.flushes + LENGTH_SIZE * number,
            is_input=False,
            macro=macro,
            accessor=accessor,
        )
        for number, (tensor, (macro, accessor)) in enumerate(zip(timed, names, strict=True), 1)
    )
    opened = {x.name: x.model_copy(update={"lengths": {axes[x.name]: x.name}}) for x in timed}
    return tuple(opened.get(tensor.name, tensor) for tensor in outputs), lengths

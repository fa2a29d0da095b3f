"""Gives every buffer a place in one of the bundle's three regions."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from glowbridge.backends.builtin.calls import Call
from glowbridge.backends.builtin.planner import Block, Plan, plan
from glowbridge.backends.builtin.views import Buffer
from glowbridge.bundle.compiled import ALIGNMENT, aligned

# Smaller constants are not worth a cache line each.
_SMALL_ALIGNMENT = 8


@dataclass(frozen=True)
class Regions:
    offsets: dict[Buffer, int]  # each within the region of its role
    constants: bytes
    mutable_size: int
    activations: Plan


def lay_out(calls: Sequence[Call], ports: Sequence[Buffer]) -> Regions:
    """`ports` are the inputs and outputs."""
    steps: dict[Buffer, list[int]] = {}
    for step, call in enumerate(calls):
        for view in call.views():
            steps.setdefault(view.buffer, []).append(step)

    offsets, constants = _lay_out_constants([b for b in steps if b.role == "constant"])
    mutable_size = 0
    for port in ports:
        offsets[port] = mutable_size
        mutable_size += aligned(port.nbytes)

    temporaries = {b: i for i, b in enumerate(b for b in steps if b.role == "activation")}
    blocks = []
    for buffer in temporaries:
        first, last = steps[buffer][0], steps[buffer][-1]
        call = calls[first]
        shared = call.may_overwrite if call.result and call.result.buffer is buffer else ()
        indices = tuple(temporaries[view.buffer] for view in shared if view.buffer in temporaries)
        blocks.append(Block(buffer.nbytes, first, last, indices))
    activations = plan(blocks, ALIGNMENT)
    offsets.update(zip(temporaries, activations.offsets, strict=True))
    return Regions(offsets, constants, mutable_size, activations)


def _lay_out_constants(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], bytes]:
    """In order of first use, with equal contents stored once."""
    pieces: list[bytes | memoryview] = []
    size = 0
    known: dict[bytes, int] = {}
    offsets = {}
    for buffer in buffers:
        assert buffer.data is not None
        contents = buffer.data.data
        digest = hashlib.sha256(contents).digest()
        if digest not in known:
            start = aligned(size, ALIGNMENT if buffer.nbytes >= ALIGNMENT else _SMALL_ALIGNMENT)
            pieces += [bytes(start - size), contents]
            known[digest], size = start, start + buffer.nbytes
        offsets[buffer] = known[digest]
    return offsets, b"".join([*pieces, bytes(aligned(size) - size)])

"""Decides which leaves of a changed attribute become state tensors, and with what reset values.

A leaf is a tensor or number inside the attribute's lists, tuples and dicts. `discovery.py` records
the values over several calls; this module only compares them, and words the refusals.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.state.module_state import NUMBER_TYPES
from glowbridge.frontend.pytorch.state.references import Reference, is_array
from glowbridge.frontend.pytorch.state.snapshot import Leaf, Value

NO_STATE_HINT = "or pass --no-state to start every call from the module as it is now"


def has_growing_entry(item: object, calls: Sequence[Value]) -> bool:
    """Whether `item` is a dict that keeps its keys, while something inside it changes in length."""
    keys = calls[0].structure.context
    is_kept = all(value.item is item and value.structure.context == keys for value in calls)
    return isinstance(item, dict) and is_kept and len(calls[0].leaves) != len(calls[-1].leaves)


def varying_leaves(ref: Reference, calls: Sequence[Value], other: Value) -> list[int]:
    """The indices of the leaves that later calls write, or that depend on the first inputs."""
    later = calls[0]
    if any(layout(value) != layout(later) for value in (*calls, other)):
        why = "its length, shape or type differs from call to call, and a bundle's memory is fixed"
        raise unsupported_state(ref, why, "Give it its full size in __init__")
    written = {
        index: leaf.item
        for index, leaf in enumerate(later.leaves)
        if not all(leaf.is_untouched(value.leaves[index]) for value in calls)
    }
    # In a delay line made as `[zeros] * n`, a few calls reach only some of the places.
    moving = {id(item) for item in written.values() if isinstance(item, torch.Tensor | float)}
    varying = []
    for index, leaf in enumerate(later.leaves):
        is_written = index in written or id(leaf.item) in moving
        if is_written or (can_carry(leaf) and not leaf.equals(other.leaves[index])):
            if not can_carry(leaf):
                raise unsupported_type(ref, leaf)
            varying.append(index)
    return varying


def can_carry(leaf: Leaf) -> bool:
    return isinstance(leaf.item, torch.Tensor) or type(leaf.item) in NUMBER_TYPES


def layout(value: Value) -> object:
    """The nesting, shapes and types of a value, which a state must keep from call to call."""
    kinds = [
        (leaf.content.shape, leaf.content.dtype) if is_array(leaf.content) else type(leaf.content)
        for leaf in value.leaves
    ]
    return value.structure, kinds


def reset_value(start: Value, later: Value, index: int) -> torch.Tensor:
    """The leaf's value in the module as given, or zeros if it has none yet, as for None."""
    content: Any = later.leaves[index].content
    zeros = torch.zeros_like(torch.as_tensor(content, dtype=NUMBER_TYPES.get(type(content))))
    if start.structure == later.structure and can_carry(start.leaves[index]):
        with suppress(RuntimeError):  # Its shape doesn't broadcast to the later one.
            return zeros.copy_(torch.as_tensor(start.leaves[index].content, dtype=zeros.dtype))
    return zeros


def unsupported_type(ref: Reference, leaf: Leaf) -> ModelError:
    cause = f"it holds a value of type {type(leaf.item).__name__}, and state is tensors or numbers"
    return unsupported_state(ref, cause, "Keep it in a tensor")


def unsupported_state(ref: Reference, cause: str, remedy: str) -> ModelError:
    return ModelError(
        f"forward changes {ref.path!r} and reads it again, but a bundle can't carry it: "
        f"{cause}. {remedy}, {NO_STATE_HINT}"
    )

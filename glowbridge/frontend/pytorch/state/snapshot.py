"""Records everything that a module could change, so that changes can be seen and undone."""

import copy
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from glowbridge.frontend.pytorch.state import references
from glowbridge.frontend.pytorch.state.references import CONTAINERS, MISSING, Reference, is_array

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, torch.Size, torch.dtype, torch.device)


@dataclass(frozen=True)
class Leaf:
    """One leaf of a pytree, as it was at one moment."""

    item: Any
    content: Any  # a copy, if the item can change
    version: int = 0  # PyTorch's count of in-place updates to a tensor

    def equals(self, other: "Leaf") -> bool:
        one, two = self.content, other.content
        if type(one) is not type(two):
            return False
        if is_array(one):
            return one is two or same_values(one, two)
        if isinstance(one, CONTAINERS):
            return _same_items(one, two)
        if isinstance(one, _PLAIN):
            return bool(one == two or (one != one and two != two))
        # PyTorch's recurrent layers renew weak references to weights that a hook computes.
        return one is two or isinstance(one, weakref.ref)

    def is_untouched(self, other: "Leaf") -> bool:
        """Whether nothing was written between the two moments.

        A tensor that was overwritten with the same values counts as written, since it could get
        others next time.
        """
        is_same_tensor = self.item is other.item and self.version == other.version
        return self.equals(other) and (is_same_tensor or not isinstance(self.item, torch.Tensor))


@dataclass(frozen=True)
class Value:
    """What a reference held at one moment, flattened as a pytree."""

    item: Any
    structure: pytree.TreeSpec
    keys: list[str]  # each leaf's suffix to the reference's path, such as `_0`
    leaves: list[Leaf]

    def is_untouched(self, other: "Value") -> bool:
        pairs = zip(self.leaves, other.leaves, strict=True)
        return self.structure == other.structure and all(a.is_untouched(b) for a, b in pairs)


class Snapshot:
    """Copies of all the containers, attributes and arrays that can be reached from `roots`."""

    def __init__(self, roots: Mapping[str, object], *, with_parameters: bool = True) -> None:
        self.graph = found = references.ObjectGraph(roots)
        self._containers = [(item, _shallow_copy(item)) for item in found.containers]
        self._refs = [(ref, ref.get()) for ref in found.single_refs]
        self._arrays: dict[int, tuple[Any, Any, Any]] = {
            id(array): (array, getattr(array, "data", None), _copy(array))
            for array in found.arrays
            if with_parameters or not isinstance(array, torch.nn.Parameter)
        }
        self._changed: set[int] = set()

    def restore(self) -> None:
        """Puts everything back in place, so that every object keeps its identity."""
        for container, saved in self._containers:
            if not _same_items(container, saved):
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(saved)
        for ref, item in self._refs:
            ref.set(item)
        for key, (array, memory, saved) in self._arrays.items():
            if same_values(array, saved):
                continue
            self._changed.add(key)
            if isinstance(array, torch.Tensor):
                array.data = memory.copy_(saved)  # Views of the tensor share this memory.
            else:
                array[...] = saved

    def forget_unchanged_parameters(self) -> None:
        """Frees the copies of the weights, once calls have shown that nothing writes to them."""
        self._arrays = {
            key: entry
            for key, entry in self._arrays.items()
            if key in self._changed or not isinstance(entry[0], torch.nn.Parameter)
        }

    def values(self) -> dict[Reference, Value]:
        """The current value of every reference."""
        return {ref: self.value(ref.get()) for ref in self.graph.refs()}

    def value(self, item: object = MISSING) -> Value:
        """Records `item` as it is now. An array that hasn't changed isn't copied again."""
        paths, structure = flatten(item)
        leaves = [self._leaf(leaf) for _, leaf in paths]
        return Value(item, structure, [key for key, _ in paths], leaves)

    def _leaf(self, item: Any) -> Leaf:
        if isinstance(item, CONTAINERS):
            return Leaf(item, _shallow_copy(item))
        if not is_array(item):
            return Leaf(item, item)
        *_, saved = self._arrays.get(id(item), [None])
        content = saved if saved is not None and same_values(item, saved) else _copy(item)
        is_counted = isinstance(item, torch.Tensor) and not item.is_inference()
        return Leaf(item, content, item._version if is_counted else 0)


def flatten(item: object) -> tuple[list[tuple[str, Any]], pytree.TreeSpec]:
    """Returns the leaves of nested containers, each with a name suffix, and the tree spec."""
    opened: dict[int, object] = {}

    def is_leaf(part: Any) -> bool:
        if not isinstance(part, CONTAINERS):
            return False
        if len(part) > references.MAX_ITEMS or id(part) in opened:  # It may contain itself.
            return True
        opened[id(part)] = part
        return False

    leaves, structure = pytree.tree_flatten(item, is_leaf)
    numbered = pytree.tree_unflatten(range(len(leaves)), structure)
    paths = pytree.tree_leaves_with_path(numbered)
    keys = ["".join("_" + str(key).strip(".[']") for key in path) for path, _ in paths]
    return list(zip(keys, leaves, strict=True)), structure


def same_values(one: Any, other: Any) -> bool:
    """Whether two tensors or two arrays are exactly equal, counting NaN as equal to NaN."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if isinstance(one, torch.Tensor) and torch.equal(one, other):
        return True
    return bool(((one == other) | ((one != one) & (other != other))).all())


def _copy(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()


def _shallow_copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else copy.copy(container)


def _same_items(one: Any, other: Any) -> bool:
    if len(one) != len(other) or isinstance(one, set):
        return len(one) == len(other) and bool(one == other)
    if isinstance(one, dict):
        return all(other.get(key, MISSING) is item for key, item in one.items())
    return all(a is b for a, b in zip(one, other, strict=True))

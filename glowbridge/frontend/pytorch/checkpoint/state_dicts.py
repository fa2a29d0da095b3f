"""Finds the `state_dict`s and pickled modules inside a checkpoint, which may nest them in dicts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from glowbridge.core.strings import format_shape, listing

_MAX_DEPTH = 3
_EXTRA_STATE = "_extra_state"  # PyTorch's key for what `get_extra_state` returns

# A `state_dict`'s `_metadata`: what each submodule recorded, such as its version, by path.
Metadata = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class StateDict:
    """One `state_dict` in a checkpoint."""

    location: str  # its index in the file, like "['ema']['module']"; "" for the whole file
    entries: Mapping[str, Any]
    metadata: Metadata | None = None
    prefix: str = ""  # what was stripped from the keys
    dropped: tuple[str, ...] = ()  # keys that were left out because they lack that prefix

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {key: item for key, item in self.entries.items() if isinstance(item, torch.Tensor)}

    @cached_property
    def required(self) -> dict[str, Any]:
        """The entries that a module must load, as opposed to extras such as the epoch."""
        return {
            key: item
            for key, item in self.entries.items()
            if isinstance(item, torch.Tensor | torch.ScriptObject) or key.endswith(_EXTRA_STATE)
        }

    def __str__(self) -> str:
        keys = f"the keys that start with {self.prefix!r}" if self.prefix else ""
        return " in ".join(filter(None, [keys, self.location])) or "the top level"


def find_modules(content: object) -> dict[str, torch.nn.Module]:
    """The pickled networks, by location. A nested module without parameters (a loss) is none."""
    modules = ((at, item) for at, item in _walk(content) if isinstance(item, torch.nn.Module))
    return {at: module for at, module in modules if not at or list(module.parameters())}


def find_state_dicts(content: object) -> list[StateDict]:
    """Returns every mapping in the checkpoint that holds tensors, and each module's weights."""
    found = []
    for location, item in _walk(content):
        entries = item.state_dict() if isinstance(item, torch.nn.Module) else item
        if isinstance(entries, Mapping):
            named = {key: value for key, value in entries.items() if isinstance(key, str)}
            weights = StateDict(location, named, getattr(entries, "_metadata", None))
            found += [weights] if weights.required else []
    return found


def describe(weights: StateDict) -> str:
    """Summarizes the layers that the weights suggest, for the error about a missing `--module`."""
    if not weights.tensors:
        return f"no tensors, only {listing(map(repr, weights.required))}"
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in weights.tensors.items():
        path, _, role = key.rpartition(".")
        layers[path][role] = tensor
    kinds = Counter(filter(None, map(_layer_type, layers.values())))
    keys = list(weights.tensors)
    matrices = [key for key in keys if weights.tensors[key].ndim > 1] or keys
    first, last = (
        f"{key!r} ({format_shape(weights.tensors[key].shape)})"
        for key in (matrices[0], matrices[-1])
    )
    numbers = sum(tensor.numel() for tensor in weights.tensors.values())
    counts = listing(f"{count} {kind}" for kind, count in kinds.most_common())
    return (
        f"{len(keys)} tensors of {numbers:,} numbers in all, from {first} to {last}, in the layers "
        f"{listing(repr(path) for path in layers)}"
        + (f". By their shapes, those are: {counts}" if counts else "")
    )


def _walk(item: object, location: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields each nested item with its location. It skips integer keys, which optimizers use."""
    yield location, item
    if depth < _MAX_DEPTH and isinstance(item, Mapping | list | tuple):
        is_mapping = isinstance(item, Mapping)
        for key, part in item.items() if isinstance(item, Mapping) else enumerate(item):
            if not is_mapping or (isinstance(key, str) and not key.endswith(_EXTRA_STATE)):
                yield from _walk(part, f"{location}[{key!r}]", depth + 1)


def _layer_type(layer: Mapping[str, torch.Tensor]) -> str | None:
    if "running_mean" in layer:
        return "batch norm"
    if any(role.startswith("weight_hh") for role in layer):
        return "recurrent"
    if "weight" not in layer:
        return None
    rank = layer["weight"].ndim
    if rank > 2:
        return f"convolution ({rank - 2}-D)"
    return "linear or embedding" if rank == 2 else "normalization or scaling"

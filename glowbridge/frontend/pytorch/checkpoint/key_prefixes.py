"""The ways to read a `state_dict` whose keys a wrapper or a training framework has prefixed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from glowbridge.frontend.pytorch.checkpoint.state_dicts import Metadata, StateDict

# What DataParallel and torch.compile put into keys, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod"})
# A Lightning module keeps its losses and metrics beside this.
_LIGHTNING = "model."
_MAX_PREFIX_DEPTH = 3


def is_complete(weights: StateDict) -> bool:
    """Whether it leaves out no key, or only those beside Lightning's model."""
    return not weights.dropped or weights.prefix == _LIGHTNING


class KeyRemapper:
    """Renames a table's keys, and its metadata with them, to those of one module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._keys = {_unwrapped(key): key for key in module.state_dict(keep_vars=True)}
        self._paths = _chains(path for path, _ in module.named_modules(remove_duplicate=False))

    def candidates(self, weights: StateDict) -> Iterator[StateDict]:
        """The table as it was saved comes first, then those with more and more taken off."""
        for part in _under_prefixes(weights):
            yield part
            entries = {self._own_key(key): item for key, item in part.entries.items()}
            if len(entries) == len(part.entries) and entries.keys() != part.entries.keys():
                metadata = part.metadata and self._own_metadata(part.metadata)
                yield replace(part, entries=entries, metadata=metadata)

    def _own_key(self, key: str) -> str:
        """A key that the module lacks moves with its layer, whose load hook may rename it."""
        plain = _unwrapped(key)
        if plain in self._keys:
            return self._keys[plain]
        path = plain.rpartition(".")[0]
        while path not in self._paths:
            path = path.rpartition(".")[0]
        return f"{self._paths[path][0]}.{plain[len(path) :].lstrip('.')}".lstrip(".")

    def _own_metadata(self, metadata: Metadata) -> Metadata:
        """A wrapper has a version of its own, so layers are matched from the inside out."""
        return {
            own: metadata[saved]
            for plain, chain in _chains(metadata).items()
            for own, saved in zip(self._paths.get(plain, ()), chain, strict=False)
        }


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _chains(paths: Iterable[str]) -> dict[str, list[str]]:
    """For each path without wrappers, the paths that come to it, the innermost first."""
    chains = defaultdict(list)
    for path in sorted(paths, key=len, reverse=True):
        chains[_unwrapped(path)].append(path)
    return dict(chains)


def _under_prefixes(weights: StateDict) -> Iterator[StateDict]:
    """The table, then each part of it that lies under one prefix."""
    yield weights
    metadata = _by_first_name(weights.metadata or {})
    for head, entries in _by_first_name(weights.entries).items():
        entries.pop("", None)
        # One of the other keys is enough to rule a part out, except beside Lightning's.
        start = f"{head}."
        others = (weights.prefix + key for key in weights.required if not key.startswith(start))
        dropped = weights.dropped + tuple(others if start == _LIGHTNING else islice(others, 1))
        prefix = weights.prefix + start
        part = StateDict(weights.location, entries, metadata.get(head), prefix, dropped)
        if part.required:
            is_deepest = part.prefix.count(".") == _MAX_PREFIX_DEPTH
            yield from [part] if is_deepest else _under_prefixes(part)


def _by_first_name(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, item in entries.items():
        head, _, rest = key.partition(".")
        groups[head][rest] = item
    return groups

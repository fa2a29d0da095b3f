"""Matches a `state_dict` to a module when a wrapper or a training framework has prefixed its keys.

It lists the candidates, such as the keys without `module.`, for `selection.py` to choose from.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from glowbridge.frontend.pytorch.checkpoint.state_dicts import Metadata, StateDict

# DataParallel and torch.compile insert these into keys, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod"})
# A Lightning module keeps the network under this prefix, and its losses and metrics beside it.
_LIGHTNING = "model."
_MAX_PREFIX_DEPTH = 3


def is_complete(weights: StateDict) -> bool:
    """Whether stripping the prefix dropped no key, or only keys beside Lightning's `model.`."""
    return not weights.dropped or weights.prefix == _LIGHTNING


class KeyRemapper:
    """Renames the keys of a `state_dict`, and of its metadata, to those of one module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._keys = {_unwrapped(key): key for key in module.state_dict(keep_vars=True)}
        self._paths = _chains(path for path, _ in module.named_modules(remove_duplicate=False))

    def candidates(self, weights: StateDict) -> Iterator[StateDict]:
        """Yields the weights as they were saved, and then with ever longer prefixes stripped."""
        for part in _under_prefixes(weights):
            yield part
            entries = {self._own_key(key): item for key, item in part.entries.items()}
            if len(entries) == len(part.entries) and entries.keys() != part.entries.keys():
                metadata = part.metadata and self._own_metadata(part.metadata)
                yield replace(part, entries=entries, metadata=metadata)

    def _own_key(self, key: str) -> str:
        """The module's name for a key.

        An unknown key follows its layer, whose hook may rename it.
        """
        plain = _unwrapped(key)
        if plain in self._keys:
            return self._keys[plain]
        path = plain.rpartition(".")[0]
        while path not in self._paths:
            path = path.rpartition(".")[0]
        return f"{self._paths[path][0]}.{plain[len(path) :].lstrip('.')}".lstrip(".")

    def _own_metadata(self, metadata: Metadata) -> Metadata:
        """Renames the metadata from the inside out, since each wrapper has a version of its own."""
        return {
            own: metadata[saved]
            for plain, chain in _chains(metadata).items()
            for own, saved in zip(self._paths.get(plain, ()), chain, strict=False)
        }


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _chains(paths: Iterable[str]) -> dict[str, list[str]]:
    """Groups the paths that are equal without their wrappers, with the innermost first."""
    chains = defaultdict(list)
    for path in sorted(paths, key=len, reverse=True):
        chains[_unwrapped(path)].append(path)
    return dict(chains)


def _under_prefixes(weights: StateDict) -> Iterator[StateDict]:
    """Yields the weights, and then each subset whose keys share a prefix, with that stripped."""
    yield weights
    metadata = _by_first_name(weights.metadata or {})
    for head, entries in _by_first_name(weights.entries).items():
        entries.pop("", None)
        # One dropped key is enough to rule a subset out. Under Lightning all are kept, for the
        # notice.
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

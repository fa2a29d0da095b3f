"""Loads a `state_dict` that was saved without its version metadata.

A module can convert checkpoints from its earlier versions, which it tells apart by that metadata.
Without it, the weights are loaded as each version in turn, to see whether the version matters.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.utils._pytree import keystr, tree_leaves_with_path

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.pytorch.checkpoint.state_dicts import Metadata, StateDict
from glowbridge.frontend.pytorch.checkpoint.strict_load import load_strictly

Build = Callable[[], torch.nn.Module]

_MAX_VERSIONS = 6
_PLAIN = torch.Tensor | bool | int | float | str | torch.dtype | None
_LAZY = UninitializedBuffer | UninitializedParameter


class UnknownVersionError(ModelError):
    """The weights fit several versions of the module, with different results."""


def load_unversioned(
    build: Build, weights: StateDict, path: Path, *, keeps_versions: bool
) -> tuple[torch.nn.Module, list[str]]:
    """Returns the loaded module and any notices.

    If the version matters, that is an error, unless the format `keeps_versions` and the weights
    load with no version. They are then loaded as PyTorch would load them.
    """
    loaded, errors, differing = None, [], []
    first: dict[str, Any] = {}
    for metadata in _possible_metadata(build()):
        module = build()
        before = _attributes(module)
        try:
            load_strictly(module, replace(weights, metadata=metadata), path)
        except ModelError as error:
            errors.append(error)
            continue
        outcome = _outcome(module, before)
        first = first or outcome
        differing += _differences(first, outcome)
        loaded = module, metadata
    if loaded is None:
        raise errors[-1]
    module, metadata = loaded
    if not differing:
        # A later attempt failed, and may have changed this same object, so it is loaded again.
        if metadata is not None:
            load_strictly(module := build(), replace(weights, metadata=metadata), path)
        return module, []
    name, keys = type(module).__name__, listing(map(repr, dict.fromkeys(differing)), 4)
    problem = f"{path} doesn't record which version of {name} saved it, and that changes {keys}"
    if keeps_versions and metadata is None:
        return module, [f"{problem}. It is loaded as load_state_dict does, with no version."]
    raise UnknownVersionError(
        f"{problem}. Load it into the module in Python, check the results, and save it with "
        "torch.save(module.state_dict(), FILE), which records the version"
    )


def _possible_metadata(module: torch.nn.Module) -> Iterator[Metadata | None]:
    """Yields the metadata of the current module, then of its earlier versions, and last None."""
    own: Metadata = getattr(module.state_dict(), "_metadata", {})
    yield own
    versions = {path: v for path, entry in own.items() if type(v := entry.get("version")) is int}
    for back in range(1, min(max(versions.values(), default=1), _MAX_VERSIONS)):
        older = {path: {**own[path], "version": max(v - back, 1)} for path, v in versions.items()}
        yield {**own, **older}
    yield None


def _plain_values(nested: object) -> dict[str, Any]:
    """Returns copies of the tensors and scalars in a nested dict, keyed by their paths."""
    return {
        str(path[0].key) + keystr(path[1:]): _copy(item)  # type: ignore[attr-defined]
        for path, item in tree_leaves_with_path(nested)
        if isinstance(item, _PLAIN) and not isinstance(item, _LAZY)
    }


def _copy(item: object) -> object:
    return item.detach().clone() if isinstance(item, torch.Tensor) else copy.copy(item)


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Copies what a load hook could set outside the `state_dict`, including each layer's class."""
    found = {}
    for path, part in module.named_modules():
        own = {key: item for key, item in vars(part).items() if key != "_parameters"}
        for key, item in {**own.pop("_buffers", {}), **own, "": type(part).__name__}.items():
            found[f"{path}.{key}".strip(".")] = item
    return _plain_values(found)


def _outcome(module: torch.nn.Module, before: dict[str, Any]) -> dict[str, Any]:
    """What loading set. Attributes that it left alone are omitted, as they may differ by build."""
    after = _attributes(module)
    changed = {key: after.get(key) for key in _differences(before, after)}
    return changed | _plain_values(dict(module.state_dict()))


def _differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    shared = one.keys() & other.keys()
    return [key for key in one | other if key not in shared or not is_same(one[key], other[key])]


def is_same(one: Any, other: Any) -> bool:
    """Whether two tensors or scalars are exactly equal, counting NaN as equal to NaN."""
    if isinstance(one, str | torch.dtype) or isinstance(other, str | torch.dtype):
        return type(one) is type(other) and one == other
    try:
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True

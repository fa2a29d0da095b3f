"""Loads weights through the module's own `load_state_dict`, and reports the keys that don't fit."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import format_shape, listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.checkpoint.state_dicts import StateDict
from glowbridge.frontend.pytorch.safety.pickles import contains_stub


def has_load_hooks(module: torch.nn.Module) -> bool:
    """Whether loading runs custom code, which may rename or change the weights.

    The code in `torch.nn` doesn't count: it only fills in batch norm's counter, which no output
    depends on.
    """
    return any(
        part._load_state_dict_pre_hooks
        or not method.__module__.startswith(("torch.nn.", "torch.jit."))
        for part in module.modules()
        for method in (type(part)._load_from_state_dict, type(module).load_state_dict)
    )


def mismatched_keys(weights: StateDict, own: Mapping[str, Any]) -> list[str]:
    """The keys whose shape in the file differs from that in the module's `state_dict`, `own`."""
    return [
        key
        for key, tensor in weights.tensors.items()
        if _has_shape(own.get(key)) and tensor.shape != own[key].shape
    ]


def load_strictly(module: torch.nn.Module, weights: StateDict, path: Path) -> None:
    """Loads the weights like `load_state_dict(strict=True)`, with two exceptions.

    Tied weights need only one of their keys, and extras such as the epoch may lie beside the
    weights.
    """
    name = type(module).__name__
    missing: list[str] = []
    unexpected: list[str] = []
    unread: set[str] = set()

    def review(_module: torch.nn.Module, keys: Any) -> None:
        """A post-load hook that records the bad keys, less those that are allowed."""
        tied = _tied_to_loaded(module.state_dict(keep_vars=True), keys.missing_keys)
        extra = keys.unexpected_keys
        unread.update((weights.entries.keys() - weights.required.keys()) & set(extra))
        missing[:] = keys.missing_keys[:] = [key for key in keys.missing_keys if key not in tied]
        unexpected[:] = extra[:] = [key for key in extra if key not in unread]

    _refuse_stubs(weights, module.state_dict(keep_vars=True), path)
    failure = None
    # A TorchScript module hides this method, but still runs the hooks.
    register: Any = torch.nn.Module.register_load_state_dict_post_hook
    with wrap_errors(f"{name} can't load {path}"), register(module, review):
        try:
            module.load_state_dict(_as_state_dict(weights, copied=has_load_hooks(module)))
        except RuntimeError as error:
            failure = error
    own = module.state_dict(keep_vars=True)
    problems = {
        "missing from the file": [*map(repr, missing)],
        f"not in {name}": [*map(repr, unexpected)],
        "of another shape": [
            f"{key!r} ({format_shape(weights.tensors[key].shape)} in the file, "
            f"{format_shape(own[key].shape)} in {name})"
            for key in mismatched_keys(weights, own)
            if f"size mismatch for {key}:" in str(failure)  # A hook may have reshaped the others.
        ],
    }
    lines = [f"  {problem}: {listing(keys, 20)}" for problem, keys in problems.items() if keys]
    if failure and not lines:
        lines = [f"  {line.strip():.400}" for line in str(failure).splitlines()[:8]]
    if lines:
        heading = f"the weights in {path}{weights.location} don't fit {name}:"
        remedy = "Check that --module and --module-arg build the network that was trained"
        raise ModelError("\n".join([heading, *lines, remedy])) from failure
    _refuse_stubs(weights, weights.entries.keys() - unread, path)


def _as_state_dict(weights: StateDict, *, copied: bool) -> OrderedDict[str, Any]:
    """Builds the argument of `load_state_dict`.

    It is `copied` where a hook could change tensors in place, as they may be loaded again.
    """
    entries = OrderedDict(weights.entries)
    if weights.metadata is not None:
        vars(entries)["_metadata"] = weights.metadata
    return copy.deepcopy(entries) if copied else entries


def _has_shape(item: object) -> bool:
    return isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item)


def _tied_to_loaded(own: Mapping[str, Any], missing: Iterable[str]) -> set[str]:
    """The missing keys whose memory lies inside a loaded tensor. safetensors omits such keys."""
    absent = set(missing)
    spans = {
        key: _span(item)
        for key, item in own.items()
        if absent and _has_shape(item) and item.layout == torch.strided and not item.is_meta
    }
    # A loaded tensor covers its whole span only if it is dense.
    filled = [span for k, span in spans.items() if k not in absent and len(span) == own[k].nbytes]
    return {
        key
        for key in absent & spans.keys()
        if any(span.start <= spans[key].start and spans[key].stop <= span.stop for span in filled)
    }


def _span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _refuse_stubs(weights: StateDict, keys: Iterable[str], path: Path) -> None:
    """Raises if the module would load a stub that safe unpickling put in place of an object."""
    read = {key: weights.entries.get(key) for key in keys} | {"_metadata": weights.metadata}
    if skipped := sorted(key for key, item in read.items() if contains_stub(item)):
        raise ModelError(
            f"{path} holds Python objects in {listing(map(repr, skipped))}, which the module "
            "loads. Only tensors and plain values are read safely. If you trust the file's "
            "source, add --trust-pickle"
        )

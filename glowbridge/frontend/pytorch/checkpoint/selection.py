"""Chooses the `state_dict` in a checkpoint that fits a module, and loads it.

No weight is left at its random initial value. If two different sets fit, such as a model and its
moving average, that is an error and not a guess.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.pytorch.checkpoint.key_prefixes import KeyRemapper, is_complete
from glowbridge.frontend.pytorch.checkpoint.quantized import quantized_like
from glowbridge.frontend.pytorch.checkpoint.state_dicts import StateDict
from glowbridge.frontend.pytorch.checkpoint.strict_load import (
    has_load_hooks,
    load_strictly,
    mismatched_keys,
)
from glowbridge.frontend.pytorch.checkpoint.versions import (
    Build,
    UnknownVersionError,
    is_same,
    load_unversioned,
)

_MAX_ATTEMPTS = 12


def load_weights(
    build: Build, state_dicts: Sequence[StateDict], path: Path, *, keeps_versions: bool = True
) -> tuple[torch.nn.Module, list[str]]:
    """Returns the loaded module and any notices.

    `build` makes a fresh module. `keeps_versions` says whether the file's format can store
    PyTorch's version metadata, which safetensors can't.
    """
    build, module, quantization_notices = quantized_like(build, state_dicts, path)
    own, remapper = module.state_dict(keep_vars=True), KeyRemapper(module)
    candidates = [list(remapper.candidates(weights)) for weights in state_dicts]

    def fit(part: StateDict) -> tuple[int, int, int]:
        """A sort key: the most known keys first, and then the fewest wrong shapes."""
        known = sum(key in own for key in part.entries)
        return known, -len(mismatched_keys(part, own)), 0 if known else len(part.required)

    complete = [[part for part in group if is_complete(part)] for group in candidates]
    complete.sort(key=lambda group: max(map(fit, group)), reverse=True)
    chosen, notices = max(complete[0], key=fit), list[str]()
    if has_load_hooks(module):
        # A load hook may rename any key, so only loading shows which candidate fits.
        attempts = list(chain(*complete))[:_MAX_ATTEMPTS]
        chosen, module, notices = _first_that_loads(build, attempts, chosen, path, keeps_versions)
    else:
        load_strictly(module, chosen, path)

    if alternatives := [part for part in chain(*candidates) if _is_alternative(part, chosen, own)]:
        raise ambiguity_error(path, list(dict.fromkeys(map(str, (chosen, *alternatives)))))
    if dropped := listing(map(repr, chosen.dropped)):
        notices.append(f"the weights are {chosen}, which leaves out {dropped}.")
    return module, [*quantization_notices, *notices]


def ambiguity_error(path: Path, locations: Sequence[str]) -> ModelError:
    """The error for a checkpoint in which several different sets of weights fit."""
    return ModelError(
        f"{path} holds several different sets of weights that fit: {listing(locations)}. "
        "Write the one you mean to a file of its own with torch.save, and pass that"
    )


def _first_that_loads(
    build: Build, attempts: list[StateDict], closest: StateDict, path: Path, keeps_versions: bool
) -> tuple[StateDict, torch.nn.Module, list[str]]:
    """Loads each attempt in turn. If none fits, raises the error of the `closest` one."""
    errors: list[ModelError] = []
    for part in attempts:
        try:
            if part.metadata is None:
                return part, *load_unversioned(build, part, path, keeps_versions=keeps_versions)
            load_strictly(module := build(), part, path)
        except UnknownVersionError:
            raise
        except ModelError as error:
            errors.insert(0 if part is closest else len(errors), error)
        else:
            return part, module, []
    raise errors[0]


def _is_alternative(part: StateDict, chosen: StateDict, own: Mapping[str, Any]) -> bool:
    """Whether `part` would fit the module as well as `chosen` does, but has other values."""
    known = sum(key in own or key in chosen.required for key in part.required)
    if known < len(chosen.required):
        return False
    if not set(mismatched_keys(part, own)).issubset(mismatched_keys(chosen, own)):
        return False
    return any(
        tensor is not chosen.tensors[key] and not is_same(tensor, chosen.tensors[key].to(tensor))
        for key, tensor in part.tensors.items()
        if key in chosen.tensors
    )

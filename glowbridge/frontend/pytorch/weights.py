"""Chooses the weights in a checkpoint that fit a module: none is left random, none is guessed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.core.wording import listing
from glowbridge.frontend.pytorch.checkpoint import Weights
from glowbridge.frontend.pytorch.key_prefixes import KeyReader, is_whole
from glowbridge.frontend.pytorch.state_dicts import (
    converts_checkpoints,
    load_strictly,
    misshapen_keys,
)
from glowbridge.frontend.pytorch.versions import (
    Build,
    UnknownVersionError,
    is_same,
    load_unversioned,
)

_MOST_ATTEMPTS = 12


def load_weights(
    build: Build, tables: Sequence[Weights], path: Path, *, keeps_versions: bool = True
) -> tuple[torch.nn.Module, list[str]]:
    """The module with the table that fits it, and notices. `build` makes a fresh module."""
    module = build()
    own, reader = module.state_dict(keep_vars=True), KeyReader(module)
    readings = [list(reader.readings(table)) for table in tables]

    def fit(part: Weights) -> tuple[int, int, int]:
        known = sum(key in own for key in part.entries)
        return known, -len(misshapen_keys(part, own)), 0 if known else len(part.required)

    whole = [[part for part in of_table if is_whole(part)] for of_table in readings]
    whole.sort(key=lambda of_table: max(map(fit, of_table)), reverse=True)
    chosen, notices = max(whole[0], key=fit), list[str]()
    if converts_checkpoints(module):
        # Its hooks may rename any key, so only loading shows what fits.
        attempts = [part for of_table in whole for part in of_table][:_MOST_ATTEMPTS]
        chosen, module, notices = _first_that_loads(build, attempts, chosen, path, keeps_versions)
    else:
        load_strictly(module, chosen, path)

    rivals = [part for of_table in readings for part in of_table if _is_rival(part, chosen, own)]
    if rivals:
        raise ambiguous(path, list(dict.fromkeys(map(str, (chosen, *rivals)))))
    if left_out := listing(map(repr, chosen.left_out)):
        notices.append(f"the weights are {chosen}, which leaves out {left_out}.")
    return module, notices


def ambiguous(path: Path, places: Sequence[str]) -> ModelError:
    return ModelError(
        f"{path} holds several different sets of weights that fit: {listing(places)}. "
        "Write the one you mean to a file of its own with torch.save, and pass that"
    )


def _first_that_loads(
    build: Build, attempts: Sequence[Weights], closest: Weights, path: Path, keeps_versions: bool
) -> tuple[Weights, torch.nn.Module, list[str]]:
    """If none does, the error is that of the one whose keys are `closest` to the module's."""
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


def _is_rival(part: Weights, chosen: Weights, own: Mapping[str, Any]) -> bool:
    """Whether these weights would fit too, and give other results."""
    known = sum(key in own or key in chosen.required for key in part.required)
    if known < len(chosen.required):
        return False
    if not set(misshapen_keys(part, own)).issubset(misshapen_keys(chosen, own)):
        return False
    return any(
        tensor is not chosen.tensors[key] and not is_same(tensor, chosen.tensors[key].to(tensor))
        for key, tensor in part.tensors.items()
        if key in chosen.tensors
    )

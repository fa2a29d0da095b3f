"""Loads a checkpoint's weights into a module strictly: none is left random, none is guessed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from glowbridge.errors import ModelError
from glowbridge.frontend.pytorch.checkpoint import Weights
from glowbridge.frontend.wording import blame
from glowbridge.wording import listing, spell_dims

# What DataParallel and torch.compile put into keys, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod"})
# A Lightning module keeps its losses and metrics beside this.
_LIGHTNING = "model."
_MAX_PREFIX_DEPTH = 3

_Tensors = Mapping[str, torch.Tensor]


def load_weights(module: torch.nn.Module, tables: Sequence[Weights], path: Path) -> list[str]:
    """Load the table that fits best, and return notices about the choice."""
    own = module.state_dict(keep_vars=True)
    spellings = {_unwrapped(key): key for key in own}
    candidates = [_respell(part, spellings) for table in tables for part in _under_prefixes(table)]
    scores = [sum(key in own for key in part.tensors) for part in candidates]
    usable = [
        n for n, part in enumerate(candidates) if not part.left_out or part.prefix == _LIGHTNING
    ]
    best = max(usable, key=lambda n: (scores[n], -len(_misshapen(candidates[n].tensors, own))))
    chosen = candidates[best]
    if not scores[best]:
        chosen = max(tables, key=lambda table: len(table.tensors))
    _load_strictly(module, chosen, path)

    rivals = [
        part
        for part, score in zip(candidates, scores, strict=True)
        if score >= scores[best] and _is_rival(part.tensors, chosen.tensors, own)
    ]
    if rivals:
        raise ambiguous(path, [str(part) for part in (chosen, *rivals)])
    left_out = listing(map(repr, chosen.left_out))
    return [f"the weights are {chosen}, which leaves out {left_out}."] if left_out else []


def ambiguous(path: Path, places: Sequence[str]) -> ModelError:
    return ModelError(
        f"{path} holds several different sets of weights that fit: {listing(places)}. "
        "Write the one you mean to a file of its own with torch.save, and pass that"
    )


def _under_prefixes(table: Weights) -> Iterator[Weights]:
    """The table, then each part of it that lies under one prefix."""
    yield table
    groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in table.tensors.items():
        head, dot, rest = key.partition(".")
        if dot:
            groups[head][rest] = tensor
    for head, tensors in groups.items():
        # One of the other keys is enough to rule a part out, except beside Lightning's.
        others = (table.prefix + key for key in table.tensors if not key.startswith(f"{head}."))
        left_out = tuple(others if f"{head}." == _LIGHTNING else islice(others, 1))
        part = Weights(table.place, tensors, f"{table.prefix}{head}.", table.left_out + left_out)
        yield from _under_prefixes(part) if part.prefix.count(".") < _MAX_PREFIX_DEPTH else [part]


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _respell(table: Weights, spellings: Mapping[str, str]) -> Weights:
    """The table under the module's own keys, where only wrappers set the two apart."""
    tensors = {spellings.get(_unwrapped(key), key): item for key, item in table.tensors.items()}
    return replace(table, tensors=tensors) if len(tensors) == len(table.tensors) else table


def _misshapen(tensors: _Tensors, own: _Tensors) -> list[str]:
    return [
        key
        for key, tensor in tensors.items()
        if key in own
        and not torch.nn.parameter.is_lazy(own[key])
        and tensor.shape != own[key].shape
    ]


def _is_rival(tensors: _Tensors, chosen: _Tensors, own: _Tensors) -> bool:
    """Whether these would fit too, and give other results."""
    shared = (key for key in tensors if key in chosen and tensors[key] is not chosen[key])
    differ = any(not torch.equal(tensors[key], chosen[key]) for key in shared)
    return differ and not _misshapen(tensors, own)


def _load_strictly(module: torch.nn.Module, table: Weights, path: Path) -> None:
    name, own = type(module).__name__, module.state_dict(keep_vars=True)
    misshapen = _misshapen(table.tensors, own)
    fitting = {key: tensor for key, tensor in table.tensors.items() if key not in misshapen}
    with blame(f"{name} can't load {path}"):
        missing, unexpected = module.load_state_dict(fitting, strict=False)
    # Tied weights need only one of their keys, which is all that safetensors stores.
    given = {id(own[key]) for key in table.tensors if key in own}
    problems = {
        "missing from the file": [repr(key) for key in missing if id(own.get(key)) not in given],
        f"not in {name}": [repr(key) for key in unexpected],
        "of another shape": [
            f"{key!r} ({spell_dims(table.tensors[key].shape)} in the file, "
            f"{spell_dims(own[key].shape)} in {name})"
            for key in misshapen
        ],
    }
    if lines := [f"  {problem}: {listing(keys, 20)}" for problem, keys in problems.items() if keys]:
        raise ModelError(
            "\n".join(
                [
                    f"the weights in {path}{table.place} don't fit {name}:",
                    *lines,
                    "Check that --module and --module-arg build the network that was trained",
                ]
            )
        )

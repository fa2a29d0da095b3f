"""Finds the `--dim` flags that would work, for a layer that can't take the given range of lengths.

Each suggestion is tried by flattening again, since a later layer may need a narrower range still.
"""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace

from glowbridge.core.errors import Blocker
from glowbridge.graph.lengths import Length
from glowbridge.graph.symbolic.conditions import LengthRefusal
from glowbridge.options import Bounds, ModelOptions

# Each blocker, with its refusal if that was about lengths.
Blockers = Mapping[Blocker, LengthRefusal | None]
_Dims = Mapping[str, int | Bounds]

_MAX_TRIALS = 16


def with_working_dims(
    blockers: Blockers,
    lengths: list[Length],
    options: ModelOptions,
    retry: Callable[[ModelOptions], Blockers],
) -> list[Blocker]:
    """Returns the blockers, with working flags as the remedy. The caller sets the `lengths`."""
    if not lengths and not any(blockers.values()):
        return list(blockers)

    def attempt(dims: _Dims) -> Blockers:
        return retry(replace(options, dims={**options.dims, **dims}))

    dims, left = _narrowed(blockers, attempt)
    if not dims and lengths:
        blamed = {length for refusal in blockers.values() if refusal for length in refusal.lengths}
        for fixed in dict.fromkeys((tuple(filter(blamed.__contains__, lengths)), tuple(lengths))):
            dims = {length.name: length.high for length in fixed}
            if dims and not (left := attempt(dims)):
                break
    flags = " ".join(f"--dim {shlex.quote(f'{name}={size}')}" for name, size in dims.items())
    remaining = {blocker.subject for blocker in left}
    return [
        blocker
        if blocker.subject in remaining
        else replace(blocker, remedy=_remedy(flags, refusal))
        for blocker, refusal in blockers.items()
    ]


def _narrowed(blockers: Blockers, attempt: Callable[[_Dims], Blockers]) -> tuple[_Dims, Blockers]:
    """Narrows the ranges until no layer refuses them. Returns no dims if that doesn't work."""
    dims: dict[str, int | Bounds] = {}
    left = blockers
    for _ in range(_MAX_TRIALS):
        refusal = next(filter(None, left.values()), None)
        if refusal is None:
            return dims, left
        length = refusal.narrowed
        if length is None or (length.is_computed and length.low == length.high):
            break
        dims[length.name] = (
            Bounds(length.low, length.high) if length.low < length.high else length.high
        )
        left = attempt(dims)
    return {}, blockers


def _remedy(flags: str, refusal: LengthRefusal | None) -> str:
    if refusal is None or not refusal.must_be_equal:
        return f"Pass {flags}"
    return f"If those are always equal, give their axes one name in --shape. Otherwise pass {flags}"

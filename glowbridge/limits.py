"""`--max-ram` and `--max-flash`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.plan import PlannedCall
from glowbridge.errors import ModelError, UsageError

Size = int | str | None

_MOST_NAMED = 4

# K and M alone are binary, as in linker scripts and data sheets.
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9} | {
    prefix + ending: 1024**power
    for power, prefix in enumerate("kmg", start=1)
    for ending in ("", "ib")
}


@dataclass(frozen=True)
class Limits:
    """In bytes; None is no limit."""

    ram: int | None = None
    flash: int | None = None


def parse_limits(max_ram: Size, max_flash: Size) -> Limits:
    return Limits(_bytes("--max-ram", max_ram), _bytes("--max-flash", max_flash))


def check_limits(manifest: Manifest, limits: Limits) -> None:
    """Raise if the bundle doesn't fit, naming every limit that it passes."""
    memory = manifest.memory
    excesses = [
        f"it needs {needed:,} bytes of {kind}, which is {needed - limit:,} more than "
        f"--max-{kind.lower()} {limit:,}: {describe(manifest)}"
        for kind, needed, limit, describe in (
            ("RAM", memory.ram, limits.ram, _describe_ram),
            ("flash", memory.flash, limits.flash, _describe_flash),
        )
        if limit is not None and needed > limit
    ]
    if excesses:
        advice = "Raise the limit or shrink the model"
        if manifest.optimize == "speed" and manifest.backend == "builtin":
            advice += ", or try --optimize size"
        lines = [f"the bundle doesn't fit {manifest.target}, so nothing was written:", *excesses]
        raise ModelError("\n  ".join(lines) + f"\n{advice}.")


def _describe_ram(manifest: Manifest) -> str:
    """What the RAM is spent on."""
    memory, plan = manifest.memory, manifest.plan
    shares = f"{memory.activations:,} of activations and {memory.mutable:,} of inputs and outputs"
    live = [buffer for buffer in plan.buffers if buffer.first <= plan.peak <= buffer.last]
    if not live:
        return shares
    held = _largest((buffer.size, plan.calls[buffer.first]) for buffer in live)
    return f"{shares}\n    the peak is at {_name(plan.calls[plan.peak])}, and holds{held}"


def _describe_flash(manifest: Manifest) -> str:
    shares = f"{manifest.memory.constant:,} of weights and {manifest.memory.code or 0:,} of code"
    largest = _largest((call.weights, call) for call in manifest.plan.calls if call.weights)
    return f"{shares}\n    the largest weights are{largest}" if largest else shares


def _largest(costs: Iterable[tuple[int, PlannedCall]]) -> str:
    """A line for each of the first few."""
    ranked = sorted(costs, key=lambda cost: -cost[0])[:_MOST_NAMED]
    return "".join(f"\n      {size:,} for {_name(call)}" for size, call in ranked)


def _name(call: PlannedCall) -> str:
    return " + ".join(map(repr, call.layers[:_MOST_NAMED])) or call.title


def _bytes(flag: str, given: Size) -> int | None:
    if given is None:
        return None
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([a-z]*)", str(given).lower())
    if not found or found[2] not in _UNITS:
        raise UsageError(f"can't read {flag} {given!r:.200}; write it like {flag} 64KiB or 65536")
    return int(Decimal(found[1]) * _UNITS[found[2]])

"""Checks a bundle against `--max-ram` and `--max-flash`, and names the layers that need most."""

from collections.abc import Iterable

from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.plan import PlannedCall
from glowbridge.core.errors import ModelError
from glowbridge.core.strings import short_layer_name
from glowbridge.options import BuildOptions

_MAX_NAMED = 4


def check_limits(manifest: Manifest, build: BuildOptions) -> None:
    """Raise if the bundle doesn't fit, naming every limit that it exceeds."""
    memory = manifest.memory
    excesses = [
        f"it needs {needed:,} bytes of {kind}, which is {needed - limit:,} more than "
        f"--max-{kind.lower()} {limit:,}: {describe(manifest)}"
        for kind, needed, limit, describe in (
            ("RAM", memory.ram, build.max_ram, _describe_ram),
            ("flash", memory.flash, build.max_flash, _describe_flash),
        )
        if limit is not None and needed > limit
    ]
    if excesses:
        advice = "Raise the limit or shrink the model"
        if manifest.optimize == "speed" and manifest.plan.calls:
            advice += ", or try --optimize size"
        lines = [f"the bundle doesn't fit {manifest.target}, so nothing was written:", *excesses]
        raise ModelError("\n  ".join(lines) + f"\n{advice}.")


def _describe_ram(manifest: Manifest) -> str:
    """Break the RAM down, with the largest buffers that are live at the peak."""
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
    """Format a line for each of the largest few sizes."""
    ranked = sorted(costs, key=lambda cost: -cost[0])[:_MAX_NAMED]
    return "".join(f"\n      {size:,} for {_name(call)}" for size, call in ranked)


def _name(call: PlannedCall) -> str:
    return " + ".join(repr(short_layer_name(x)) for x in call.layers[:_MAX_NAMED]) or call.title

"""Meets `--max-flash` by giving up speed, and refuses a bundle that still exceeds a budget."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.plan import PlannedCall
from glowbridge.core.errors import ModelError
from glowbridge.core.strings import counted, listing, short_layer_name
from glowbridge.options import BuildOptions

_MAX_NAMED = 4


def build_within_limits(
    make: Callable[[BuildOptions, tuple[str, ...]], Manifest], build: BuildOptions
) -> tuple[Manifest, BuildOptions]:
    """Build ever smaller bundles until one fits the flash, and return it with its options.

    `make` builds one, and adds the given notices to it. Only the C++ compiler knows the size of the
    code, so each attempt is a whole build.
    """
    manifest = least = make(build, ())
    while smaller := _smaller_options(manifest, build):
        build, manifest = smaller, make(smaller, (_describe_savings(smaller),))
        least = min(least, manifest, key=lambda each: each.memory.flash)
    _check_limits(least, build)  # If the last attempt fits the flash, it is also the least.
    return manifest, build


def _smaller_options(manifest: Manifest, build: BuildOptions) -> BuildOptions | None:
    """Return the options to try next, or None if the bundle fits or nothing is left to give up."""
    excess = 0 if build.max_flash is None else manifest.memory.flash - build.max_flash
    if excess <= 0 or build.optimize == "size" or not manifest.plan.calls:
        return None
    if not manifest.plan.tradeoffs:
        return replace(build, optimize="size", given_up=())
    given_up = list(build.given_up)
    for tradeoff in sorted(manifest.plan.tradeoffs, key=lambda each: each.cycles_per_byte):
        if excess > 0:
            given_up.append(tradeoff.key)
            excess -= tradeoff.extra_bytes
    return replace(build, given_up=tuple(given_up))


def _describe_savings(build: BuildOptions) -> str:
    if build.optimize == "size":
        return "the bundle is optimized for size, since one for speed doesn't fit --max-flash."
    kinds = Counter(kind for kind, *_ in build.given_up)
    what = listing(f"the {kind} of {counted(count, 'layer')}" for kind, count in kinds.items())
    return f"to fit --max-flash, the bundle is slower: it does without {what}."


def _check_limits(manifest: Manifest, build: BuildOptions) -> None:
    """Raise if the bundle doesn't fit, naming every limit that it exceeds."""
    memory = manifest.memory
    excesses = [
        f"it needs {least}{needed:,} bytes of {kind}, which is {needed - limit:,} more than "
        f"--max-{kind.lower()} {limit:,}: {describe(manifest)}"
        for kind, least, needed, limit, describe in (
            ("RAM", "", memory.ram, build.max_ram, _describe_ram),
            ("flash", "at least ", memory.flash, build.max_flash, _describe_flash),
        )
        if limit is not None and needed > limit
    ]
    if excesses:
        advice = "Raise the limit or shrink the model"
        if build.optimize == "speed" and manifest.plan.calls:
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

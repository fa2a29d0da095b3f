"""Meets `--max-ram` and `--max-flash` by giving up speed, and refuses what still exceeds one."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.plan import PlannedCall
from glowbridge.core.errors import ModelError
from glowbridge.core.strings import counted, listing, short_layer_name
from glowbridge.options import BuildOptions

_MAX_NAMED = 4
# A state's marker and a stream's counters add at most this to the RAM that the back end plans.
_LOADER_BYTES = 256


def build_within_limits(
    make: Callable[[BuildOptions, tuple[str, ...]], Manifest], build: BuildOptions
) -> tuple[Manifest, BuildOptions]:
    """Build ever smaller bundles until one fits both budgets, and return it with its options.

    `make` builds one, and adds the given notices to it. Only the C++ compiler knows the size of the
    code, so each attempt is a whole build. Within one, the back end chooses a plan for the RAM.
    """
    attempts, notices = [make(build, ())], tuple[str, ...]()
    while smaller := _smaller_options(attempts[-1], build):
        if savings := _describe_savings(attempts[-1], build, smaller):
            notices = notices + savings if build.optimize == "size" else savings
        build = smaller
        attempts.append(make(build, notices))
    # If the last attempt fits, it is also the nearest.
    _check_limits(min(attempts, key=lambda each: _excesses(each, build)), build)
    return attempts[-1], build


def _excesses(manifest: Manifest, build: BuildOptions) -> tuple[int, int]:
    """Return by how many bytes the bundle exceeds the RAM and the flash."""
    pairs = (manifest.memory.ram, build.max_ram), (manifest.memory.flash, build.max_flash)
    ram, flash = (0 if limit is None else max(needed - limit, 0) for needed, limit in pairs)
    return ram, flash


def _smaller_options(manifest: Manifest, build: BuildOptions) -> BuildOptions | None:
    """Return the options to try next, or None if the bundle fits or nothing is left to give up."""
    (ram, flash), plan = _excesses(manifest, build), manifest.plan
    if not (ram or flash) or not plan.calls:
        return None
    if build.max_activations is None:
        if 0 < ram <= _LOADER_BYTES and (manifest.states or manifest.stream):
            return replace(build, max_activations=manifest.memory.activations - ram)
        fastest = plan.alternatives[0].activations if plan.alternatives else 0
        if build.max_ram is None and manifest.memory.activations < fastest:
            return replace(build, max_activations=fastest)  # This saves the code of its loops.
    if build.optimize == "size":
        left = tuple(each.key for each in plan.tradeoffs if each.key not in build.given_up)
        return replace(build, given_up=build.given_up + left) if left else None
    if ram or not plan.tradeoffs:
        return replace(build, optimize="size", given_up=())
    given_up = list(build.given_up)
    for tradeoff in sorted(plan.tradeoffs, key=lambda each: each.cycles_per_byte):
        if flash > 0:
            given_up.append(tradeoff.key)
            flash -= tradeoff.extra_bytes
    return replace(build, given_up=tuple(given_up))


def _describe_savings(
    too_large: Manifest, before: BuildOptions, after: BuildOptions
) -> tuple[str, ...]:
    flag = "--max-ram" if _excesses(too_large, before)[0] else "--max-flash"
    if after.optimize != before.optimize:
        return (f"the bundle is optimized for size, since one for speed doesn't fit {flag}.",)
    kinds = Counter(kind for kind, *_ in after.given_up)
    if not kinds or after.given_up == before.given_up:
        return ()
    what = listing(f"the {kind} of {counted(count, 'layer')}" for kind, count in kinds.items())
    return (f"to fit {flag}, the bundle is slower: it does without {what}.",)


def _check_limits(manifest: Manifest, build: BuildOptions) -> None:
    """Raise if the bundle doesn't fit, naming every limit that it exceeds."""
    memory = manifest.memory
    excesses = [
        f"it needs at least {needed:,} bytes of {kind}, which is {needed - limit:,} more than "
        f"--max-{kind.lower()} {limit:,}: {describe(manifest)}"
        for kind, needed, limit, describe in (
            ("RAM", memory.ram, build.max_ram, _describe_ram),
            ("flash", memory.flash, build.max_flash, _describe_flash),
        )
        if limit is not None and needed > limit
    ]
    if excesses:
        lines = [f"the bundle doesn't fit {manifest.target}, so nothing was written:", *excesses]
        raise ModelError("\n  ".join(lines) + "\nRaise the limit or shrink the model.")


def _describe_ram(manifest: Manifest) -> str:
    """Break the RAM down, with the largest buffers that are live at the peak."""
    memory, plan = manifest.memory, manifest.plan
    shares = f"{memory.activations:,} of activations and {memory.mutable:,} of inputs and outputs"
    live = [buffer for buffer in plan.buffers if buffer.first <= plan.peak <= buffer.last]
    if not live:
        return shares
    held = _largest((buffer.size, plan.calls[buffer.writer or buffer.first]) for buffer in live)
    sizes = sorted((buffer.size for buffer in live), reverse=True)
    if rest := sizes[_MAX_NAMED:]:
        held += f"\n      {sum(rest):,} for {counted(len(rest), 'more buffer')}"
    if (unused := memory.activations - sum(sizes)) > 0:
        held += f"\n      {unused:,} for alignment and gaps between buffers"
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

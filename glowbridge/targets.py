"""The CPUs that a bundle can be built for. A new target is a new row."""

import platform
import sys
from dataclasses import dataclass

from glowbridge.errors import UsageError


@dataclass(frozen=True)
class Target:
    name: str
    machine: str  # as `platform.machine()` gives it on Linux
    triple: str
    flags: tuple[str, ...]  # for Clang and GCC alike
    lanes: int  # floats in a vector register; 1 selects the kernels' scalar form
    registers: int  # vector registers
    features: tuple[str, ...] = ()  # what the CPU needs beyond its machine's baseline
    cache_bytes: int = 512 << 10  # the second-level cache that blocking assumes
    glow_flags: tuple[str, ...] = ("-mcpu=generic",)  # for Glow, beside the triple and features


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "movbe", "lzcnt", "bmi", "bmi2", "avx", "avx2", "fma", "f16c")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86 = ("x86_64", "x86_64-linux-gnu")

# Within a machine, narrowest first.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64", *_X86, ("-march=x86-64",), lanes=4, registers=16),
        Target("x86-64-v3", *_X86, ("-march=x86-64-v3",), lanes=8, registers=16, features=_V3),
        Target(
            "x86-64-v4",
            *_X86,
            ("-march=x86-64-v4", "-mprefer-vector-width=512"),
            lanes=16,
            registers=32,
            features=_V4,
            cache_bytes=1 << 20,
        ),
        Target("aarch64", "aarch64", "aarch64-linux-gnu", (), lanes=4, registers=32),
    )
}


def runs_here(target: Target) -> bool:
    """Whether this machine can execute the target's code directly."""
    from glowbridge import _native

    return (
        sys.platform == "linux"
        and target.machine == platform.machine()
        and set(target.features) <= set(_native.cpu_features())
    )


def resolve_target(name: str) -> Target:
    """The row called `name`; `host` is the widest one that this machine runs."""
    if name in TARGETS:
        return TARGETS[name]
    choices = ", ".join(TARGETS)
    if name != "host":
        raise UsageError(f"unknown target {name!r}; pass --target with host, {choices}")
    runnable = [target for target in TARGETS.values() if runs_here(target)]
    if not runnable:
        raise UsageError(f"no target matches this machine; pass --target with one of {choices}")
    return runnable[-1]

"""The flags that say how to build and check a bundle."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, get_args

from glowbridge.bundle.names import bundle_name
from glowbridge.errors import UsageError
from glowbridge.limits import Limits, Size, parse_limits
from glowbridge.options import GlowOptions, Interface, TextOptions
from glowbridge.targets import Optimize, Target, portable_target, resolve_target


@dataclass(frozen=True)
class BuildFlags:
    """What `compile` does with the model once it is normalized."""

    name: str | None  # None takes the model's
    target: Target
    optimize: Optimize
    cc: str | None = None
    unroll: bool = False
    weights_text: bool = False
    verify: bool = True
    pybind: bool = False
    glow: GlowOptions | None = None  # None selects the built-in back end
    limits: Limits = field(default_factory=Limits)
    interface: Interface = field(default_factory=Interface)
    text: TextOptions | None = None
    emit_source: bool = False

    def __post_init__(self) -> None:
        if self.name is not None and (usable := bundle_name(str(self.name))) != self.name:
            raise UsageError(
                f"--name {self.name!r} can't name a C function and its files; try --name {usable}"
            )
        if self.pybind and not self.verify:
            raise UsageError("--pybind chooses how to verify, so it can't go with --no-verify")
        if self.glow and self.cc is not None:
            raise UsageError("--cc is for the built-in back end; Glow compiles with its own LLVM")
        if self.emit_source and self.glow:
            raise UsageError("--emit-source is for the built-in back end; Glow writes only objects")
        if self.emit_source and self.text:
            raise UsageError("--emit-source can't go with --tokenizer; leave one of them out")


def parse_build_flags(
    *,
    target: str,
    optimize: str | None = None,
    float_abi: str | None = None,
    max_ram: Size = None,
    max_flash: Size = None,
    **others: Any,
) -> BuildFlags:
    if optimize not in (None, *get_args(Optimize)):
        raise UsageError(f"--optimize takes {' or '.join(get_args(Optimize))}, not {optimize!r}")
    row, limits = resolve_target(target, float_abi), parse_limits(max_ram, max_flash)
    if others.get("emit_source") and target == "host":
        row = portable_target()
    favoured = cast(Optimize, optimize or row.optimize)
    return BuildFlags(target=row, optimize=favoured, limits=limits, **others)


def parse_glow_flags(
    backend: str | None,
    model_compiler: str | os.PathLike[str] | None,
    glow_arg: str | Iterable[str] | None,
    glow_timeout: float | None,
    keep_onnx: bool,
) -> GlowOptions | None:
    """None for the built-in back end."""
    if backend not in (None, "builtin", "glow"):
        raise UsageError(f"--backend takes builtin or glow, not {backend!r}")
    if glow_timeout is not None and not 0 < glow_timeout < math.inf:
        raise UsageError(f"--glow-timeout takes a number of seconds above 0, not {glow_timeout}")
    arguments = (glow_arg,) if isinstance(glow_arg, str) else tuple(glow_arg or ())
    program = None if model_compiler is None else Path(model_compiler)
    if backend == "glow" or (program and backend is None):
        return GlowOptions(program, arguments, glow_timeout, keep_onnx)
    given = {
        "--model-compiler": program,
        "--glow-arg": arguments,
        "--glow-timeout": glow_timeout,
        "--keep-onnx": keep_onnx,
    }
    for flag, value in given.items():
        if value:
            raise UsageError(f"{flag} is for --backend glow, not for the built-in back end")
    return None

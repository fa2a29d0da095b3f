"""Turns flags into options. The command line gives text; Python may give mappings instead."""

import ast
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

from glowbridge.bundle.names import bundle_name
from glowbridge.errors import UsageError
from glowbridge.limits import Limits, Size, parse_limits
from glowbridge.options import GlowOptions, InputShape, Interface, Layout, ModelOptions, TextOptions
from glowbridge.targets import Optimize, Target, portable_target, resolve_target

# A repeatable NAME=VALUE flag: a mapping, one such text or several.
Assignments = Mapping[str, Any] | str | Iterable[str] | None
Names = str | Iterable[str] | None

_T = TypeVar("_T")
_SCALAR = "scalar"
_NUMERIC_KINDS = "biuf"
_LARGEST_DIMENSION = 2**31 - 1
_MOST_TOKENS = 2**20


@dataclass(frozen=True)
class BuildFlags:
    """What `compile` does with the model once it is normalized."""

    name: str | None  # None takes the model's
    target: Target
    optimize: Optimize
    cc: str | None
    unroll: bool
    weights_text: bool
    verify: bool
    pybind: bool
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
    optimize: str | None,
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


def parse_text_flags(
    tokenizer: str | os.PathLike[str] | None,
    start_token: str | None,
    end_token: str | None,
    encoder: str | os.PathLike[str] | None,
) -> TextOptions | None:
    if tokenizer is not None:
        joined = None if encoder is None else Path(encoder)
        return TextOptions(Path(tokenizer), start_token, end_token, joined)
    if (start_token, end_token, encoder) != (None, None, None):
        raise UsageError("--start-token, --end-token and --encoder need --tokenizer FILE")
    return None


def parse_model_flags(
    shape: Assignments = None,
    dim: Assignments = None,
    const: Assignments = None,
    state: Assignments = None,
    no_state: bool = False,
    capacity: int | None = None,
    layout: str | None = None,
    input_tensor: Names = None,
    output_tensor: Names = None,
    module: str | None = None,
    module_arg: Assignments = None,
    trust_pickle: bool = False,
) -> ModelOptions:
    if layout not in (None, *get_args(Layout)):
        raise UsageError(f"--layout takes nhwc, not {layout!r}; leave it out to keep the model's")
    if capacity is not None and (type(capacity) is not int or not 1 < capacity <= _MOST_TOKENS):
        raise UsageError(f"--capacity takes 2 to {_MOST_TOKENS} tokens, not {capacity!r}")
    if module_arg and not module:
        raise UsageError("--module-arg gives arguments to --module, which is missing")
    return ModelOptions(
        shapes=_parse("--shape", shape, _shape, "image=1x3x224x224 or tokens=1x16:int64"),
        dims=_parse("--dim", dim, _dimension, "batch=4"),
        constants=_parse("--const", const, _constant, "sr=16000 or size=[2,3]"),
        state_pairs=_parse("--state", state, _tensor_name, "h=h_out"),
        lift_state=not no_state,
        capacity=capacity,
        layout=cast(Layout | None, layout),
        input_tensors=_names(input_tensor),
        output_tensors=_names(output_tensor),
        module=module,
        module_arguments=_parse("--module-arg", module_arg, _argument, "num_classes=10"),
        trust_pickle=trust_pickle,
    )


def spell_model_flags(options: ModelOptions) -> dict[str, Any]:
    """The arguments from which `parse_model_flags` makes these options again, fit for JSON."""
    return {
        "shape": {name: _spell_shape(shape) for name, shape in sorted(options.shapes.items())},
        "dim": dict(sorted(options.dims.items())),
        "const": {
            name: json.dumps(np.asarray(value).tolist())
            for name, value in sorted(options.constants.items())
        },
        "state": dict(sorted(options.state_pairs.items())),
        "no_state": not options.lift_state,
        "layout": options.layout,
        "input_tensor": options.input_tensors,
        "output_tensor": options.output_tensors,
    }


def resolve_state_names(options: ModelOptions, inputs: Collection[str]) -> ModelOptions:
    """Both sides of `--state IN=OUT` may hold `=`, so the model's inputs decide where it splits."""
    pairs = {}
    for name, output in options.state_pairs.items():
        text = f"{name}={output}"
        fitting = [candidate for candidate in inputs if text.startswith(f"{candidate}=")]
        chosen = name if name in inputs else max(fitting, key=len, default=name)
        pairs[chosen] = text[len(chosen) + 1 :]
    return replace(options, state_pairs=pairs)


def spell_dims(dims: Iterable[int | str]) -> str:
    words = list(map(str, dims))
    if any(len(word) > 1 and not word.lstrip("-").isdigit() for word in words):
        return f"[{', '.join(words)}]"  # Names would run together with the x between them.
    return "x".join(words) or _SCALAR


def _spell_shape(shape: InputShape) -> str:
    return spell_dims(shape.dims) + (f":{shape.dtype}" if shape.dtype else "")


def _parse(
    flag: str, given: Assignments, convert: Callable[[Any], _T], example: str
) -> dict[str, _T]:
    def misuse(what: object) -> UsageError:
        return UsageError(f"can't read {flag} {what!r:.200}; write it like {flag} {example}")

    def split(text: object) -> tuple[str, str]:
        if not isinstance(text, str) or "=" not in text:
            raise misuse(text)
        name, _, value = text.rpartition("=")
        return name, value

    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, str) or not isinstance(given, Iterable):
        pairs = [split(given)]
    else:
        pairs = [split(text) for text in given]

    parsed: dict[str, _T] = {}
    for name, value in pairs:
        if name in parsed:
            raise UsageError(f"{flag} names {name!r} twice; keep one")
        try:
            parsed[_tensor_name(name)] = convert(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise misuse(f"{name}={value}") from error
    return parsed


def _names(given: Names) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))


def _argument(value: Any) -> Any:
    """Text is a Python literal where it reads as one."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value


def _tensor_name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    return value


def _dimension(value: object) -> int:
    text = str(value)
    if not re.fullmatch("[0-9]+", text) or not 0 < int(text) <= _LARGEST_DIMENSION:
        raise ValueError(value)
    return int(text)


def _shape(value: Any) -> InputShape:
    if not isinstance(value, str):
        return InputShape(tuple(map(_dimension, value)))
    sizes, typed, dtype = value.partition(":")
    dims = () if sizes == _SCALAR else tuple(map(_dimension, sizes.split("x")))
    if not typed:
        return InputShape(dims)
    if dtype not in np.sctypeDict or np.dtype(dtype).kind not in _NUMERIC_KINDS:
        raise ValueError(dtype)
    # NumPy's `float` is a double, where C's, Glow's and PyTorch's is not.
    return InputShape(dims, "float32" if dtype == "float" else np.dtype(dtype).name)


def _constant(value: Any) -> NDArray[Any]:
    if isinstance(value, str):
        bare_list = "," in value and not value.startswith("[")
        text = value.replace("True", "true").replace("False", "false")
        value = json.loads(f"[{text}]" if bare_list else text)
    array = np.asarray(value)
    if array.dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(value)
    return array

"""The flags that say how to read a model."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

from glowbridge.errors import UsageError
from glowbridge.flags.quantizing import CalibrationFlag, parse_quantize_flags
from glowbridge.options import InputShape, Layout, ModelOptions
from glowbridge.wording import SCALAR, spell_dims

# A repeatable NAME=VALUE flag: a mapping, one such text or several.
Assignments = Mapping[str, Any] | str | Iterable[str] | None
Names = str | Iterable[str] | None

_T = TypeVar("_T")
_NUMERIC_KINDS = "biuf"
_LARGEST_DIMENSION = 2**31 - 1
_MOST_TOKENS = 2**20


def parse_model_flags(
    shape: Assignments = None,
    dim: Assignments = None,
    const: Assignments = None,
    state: Assignments = None,
    no_state: bool = False,
    carry_state: Names = None,
    capacity: int | None = None,
    layout: str | None = None,
    signature: str | None = None,
    input_tensor: Names = None,
    output_tensor: Names = None,
    quantize: str | None = None,
    calibration: CalibrationFlag = None,
    keep_float: Names = None,
    int8_io: bool = False,
    accept_accuracy_loss: bool = False,
    module: str | None = None,
    module_arg: Assignments = None,
    trust_pickle: bool = False,
) -> ModelOptions:
    if layout not in (None, *get_args(Layout)):
        raise UsageError(f"--layout takes nhwc, not {layout!r}; leave it out to keep the model's")
    if capacity is not None and (type(capacity) is not int or not 1 < capacity <= _MOST_TOKENS):
        raise UsageError(f"--capacity takes 2 to {_MOST_TOKENS} tokens, not {capacity!r}")
    if no_state and carry_state:
        raise UsageError("--no-state and --carry-state contradict each other; keep one")
    if module_arg and not module:
        raise UsageError("--module-arg gives arguments to --module, which is missing")
    return ModelOptions(
        shapes=parse_assignments(
            "--shape", shape, _shape, "image=1x3x224x224 or tokens=1x16:int64"
        ),
        dims=parse_assignments("--dim", dim, _dimension, "batch=4"),
        constants=parse_assignments("--const", const, _constant, "sr=16000 or size=[2,3]"),
        state_pairs=parse_assignments("--state", state, _tensor_name, "h=h_out"),
        lift_state=not no_state,
        carry_state=None if carry_state is None else _names(carry_state),
        capacity=capacity,
        layout=cast(Layout | None, layout),
        signature=signature,
        input_tensors=_names(input_tensor),
        output_tensors=_names(output_tensor),
        quantize=parse_quantize_flags(
            quantize, calibration, _names(keep_float), int8_io, accept_accuracy_loss
        ),
        module=module,
        module_arguments=parse_assignments("--module-arg", module_arg, _argument, "num_classes=10"),
        trust_pickle=trust_pickle,
    )


def spell_model_flags(options: ModelOptions) -> dict[str, Any]:
    """The arguments from which `parse_model_flags` reads the model again, fit for JSON."""
    return {
        "shape": {name: _spell_shape(shape) for name, shape in sorted(options.shapes.items())},
        "dim": dict(sorted(options.dims.items())),
        "const": {
            name: json.dumps(np.asarray(value).tolist())
            for name, value in sorted(options.constants.items())
        },
        "state": dict(sorted(options.state_pairs.items())),
        "no_state": not options.lift_state,
        "carry_state": options.carry_state,
        "layout": options.layout,
        "signature": options.signature,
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


def _spell_shape(shape: InputShape) -> str:
    return spell_dims(shape.dims) + (f":{shape.dtype}" if shape.dtype else "")


def parse_assignments(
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
    dims = () if sizes == SCALAR else tuple(map(_dimension, sizes.split("x")))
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

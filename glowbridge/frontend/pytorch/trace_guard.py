"""Detects data-dependent Python values in `forward`, which `torch.jit.trace` would make constants.

It guards quantized modules, which have to be exported by tracing, and Hugging Face models.
"""

import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from glowbridge.core.errors import ModelError

_TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{kind}__" for kind in ("bool", "int", "float", "index", "array", "contains")
}
_SIZES = {"size", "numel"}
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)


class TraceGuard(TorchFunctionMode):
    """Raises if a call turns a tensor that depends on the inputs into a Python value.

    Reading a shape doesn't count, although it gives tensors during a trace.
    """

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._varying = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _SIZES or getattr(func, "__self__", None) is torch.Tensor.shape:
            return result
        if any(tensor in self._varying for tensor in _tensors((args, kwargs))):
            if name in _TO_PYTHON:
                raise ModelError(
                    f"{_caller()} makes a Python value of a tensor that depends on the inputs. The "
                    "module is traced, so the bundle would keep the example's value: "
                    "use torch.where in place of an `if`, and leave numbers as tensors"
                )
            written = args[0] if name == "__setitem__" else result
            for tensor in _tensors(written):
                self._varying[tensor] = None
        return result


def _tensors(nested: object) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    if isinstance(nested, dict):
        return _tensors([*nested.values()])
    items = nested if isinstance(nested, tuple | list) else ()
    return [tensor for item in items for tensor in _tensors(item)]


def _caller() -> str:
    """Describes the innermost line of the user's code on the stack."""
    for frame in reversed(traceback.extract_stack()):
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES)):
            return f"line {frame.lineno} of {Path(frame.filename).name}"
    return "forward"

"""Lets the exporter trace code that updates state, where traced tensors replace the real values.

It handles writes through `.data`, indexing with a counter, and arithmetic on what was a Python
number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing

_CONSTRUCTORS = ("tensor", "as_tensor")
_TRUE_DIVISIONS = ("div", "div_", "__rdiv__", "__truediv__", "__rtruediv__", "__itruediv__")


class StateTracingMode(TorchFunctionMode):
    """Makes the traced state tensors behave as the module's own values would."""

    def __init__(self, number_names: Sequence[str]) -> None:
        super().__init__()
        self._names = listing(map(repr, number_names))
        self.numbers: list[torch.Tensor] = []  # the tensors that stand for Python numbers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if getattr(func, "__self__", None) is torch.Tensor.data:
            # The exporter would lose track of what is written through `.data`.
            return args[0].copy_(args[1]) if name == "__set__" else args[0]
        if name in ("__getitem__", "__setitem__") and _has_tensor_index(args[1]):
            return _index(*args)
        listed = args[0] if name in _CONSTRUCTORS and args and isinstance(args[0], list) else []
        if listed and all(map(self._is_number, listed)):
            args = (torch.stack(listed), *args[1:])
            self.numbers.append(args[0])
        operands = [item for item in args if isinstance(item, torch.Tensor)]
        tensors = [x for x in operands if not self._is_number(x)]
        dtypes = [kwargs.get("dtype"), *(x.dtype for x in tensors)]
        of_numbers = operands and not tensors and name not in _CONSTRUCTORS
        if of_numbers and name == "__float__":
            raise ModelError(
                f"forward changes {self._names} and reads it again, so that is state, and a bundle "
                "can't pass state to float() or to the math module. Use PyTorch's function, as in "
                "torch.sin(torch.as_tensor(phase)) for math.sin(phase)"
            )
        if of_numbers and args[0] is operands[0] and name.endswith("_"):
            # For a Python number, `n += 1` leaves other references to it as they are.
            args = (args[0].clone(), *args[1:])
        if of_numbers and (name in _TRUE_DIVISIONS or float in map(type, args)):
            # Python computes in doubles, where PyTorch would take an integer to float32.
            args = [x.double() if isinstance(x, torch.Tensor) else x for x in args]
        elif not of_numbers and torch.float64 not in dtypes:
            # A Python float doesn't make a tensor float64.
            args = [x.float() if self._is_number(x) and x.is_floating_point() else x for x in args]
        result = func(*args, **kwargs)
        if of_numbers and isinstance(result, torch.Tensor) and result.ndim == 0:
            self.numbers.append(result)
        return result

    def _is_number(self, item: object) -> bool:
        return any(item is number for number in self.numbers)


def _parts(index: object) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _has_tensor_index(index: object) -> bool:
    """Whether the index has tensors that are all single integers, like a ring buffer's pointer."""
    for part in _parts(index):
        if isinstance(part, slice) and any(map(torch.is_tensor, (part.start, part.stop))):
            raise ValueError("the bounds of a slice change from call to call")
    tensors = [part for part in _parts(index) if isinstance(part, torch.Tensor)]
    return bool(tensors) and all(x.ndim == 0 and x.dtype == torch.int64 for x in tensors)


def _index(tensor: torch.Tensor, index: object, *value: Any) -> torch.Tensor | None:
    """Reads or writes `tensor[index]`, with each scalar tensor in the index as a 1-element one.

    The exporter needs a scalar index's value at export time, but takes a 1-D index at run time.
    """
    fixed = tuple(0 if isinstance(part, torch.Tensor) else part for part in _parts(index))
    listed = tuple(part[None] if isinstance(part, torch.Tensor) else part for part in _parts(index))
    shape, taken = tensor[fixed].shape, tensor[listed]
    if not value:
        return taken.reshape(shape)
    tensor[listed] = torch.zeros_like(taken).reshape(shape).copy_(value[0]).reshape(taken.shape)
    return None

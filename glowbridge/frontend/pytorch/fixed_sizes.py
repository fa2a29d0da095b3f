"""Lets a trace treat the sizes that never change as plain numbers.

A trace records how every size is computed, which more than doubles a transformer's nodes. Eager
calls at the shortest and the longest lengths show which sizes need none of that.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class ShapeReader(TorchFunctionMode):
    """Records each reading of `Tensor.shape`, by the place in the code that reads it.

    An axis that had the same size in all the `earlier` calls is returned as an int.
    """

    def __init__(self, earlier: Sequence["ShapeReader"] = ()) -> None:
        super().__init__()
        self._earlier = earlier
        self._shapes = defaultdict[Hashable, list[tuple[int, ...]]](list)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is not torch.Tensor.shape:
            return result
        frame = inspect.currentframe()
        assert frame and frame.f_back
        place, shape = (frame.f_back.f_code, frame.f_back.f_lasti), tuple(map(int, result))
        turn = len(self._shapes[place])
        self._shapes[place].append(shape)
        seen = [reader._shapes[place] for reader in self._earlier]
        if len({len(shapes) for shapes in seen}) != 1 or turn >= len(seen[0]):
            return result
        if any(len(shapes[turn]) != len(shape) for shapes in seen):
            return result
        return torch.Size(
            size if all(shapes[turn][axis] == size for shapes in seen) else result[axis]
            for axis, size in enumerate(shape)
        )

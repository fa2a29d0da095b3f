"""Widens a module that is held in a 16-bit float type to float32, in a copy.

Bundles and NumPy have no bfloat16. Widening keeps every weight exactly.
"""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from glowbridge.frontend.pytorch.state.references import ObjectGraph

_NARROW = (torch.bfloat16, torch.float16)


def narrow_types(module: torch.nn.Module, examples: object) -> set[torch.dtype]:
    """The 16-bit float types among the tensors of the module and its example inputs."""
    return {tensor.dtype for tensor in _tensors(module, examples) if tensor.dtype in _NARROW}


def widened(module: torch.nn.Module, examples: object) -> tuple[torch.nn.Module, object]:
    """Returns copies of the module and the examples, with float32 for every 16-bit float."""
    examples = tree_map_only(torch.Tensor, _widen, examples)
    if isinstance(module, torch.jit.ScriptModule):
        return copy.deepcopy(module).float(), examples
    # `module.float()` would miss tensors in plain attributes, and would narrow float64.
    wide = copy.deepcopy(module, {id(x): _widen(x) for x in _tensors(module, None)})
    forward = wide.forward

    @functools.wraps(forward)
    def wide_forward(*args: Any, **kwargs: Any) -> Any:
        with _WideCasts():
            return forward(*args, **kwargs)

    wide.forward = wide_forward
    return wide, examples


class _WideCasts(TorchFunctionMode):
    """Gives float32 wherever the module's code names a 16-bit float type."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.bfloat16, torch.Tensor.half):
            func = torch.Tensor.float
        keywords = {name: _wide_type(item) for name, item in (kwargs or {}).items()}
        return func(*map(_wide_type, args), **keywords)


def _wide_type(item: object) -> object:
    return torch.float32 if isinstance(item, torch.dtype) and item in _NARROW else item


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in _NARROW:
        return tensor
    wide = tensor.detach().float()
    return torch.nn.Parameter(wide) if isinstance(tensor, torch.nn.Parameter) else wide


def _tensors(module: torch.nn.Module, examples: object) -> Collection[torch.Tensor]:
    arrays = ObjectGraph({"": module, "examples": examples}).arrays
    return [x for x in (*arrays, *module.parameters()) if isinstance(x, torch.Tensor)]

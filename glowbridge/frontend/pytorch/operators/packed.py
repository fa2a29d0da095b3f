"""Exports packed sequences as padded ones, with their lengths as `sequence_lens` of ONNX's layers.

A real `PackedSequence` has shapes that depend on the lengths. While the module is traced, its
`data` keeps every padded step instead, and its `batch_sizes` only stands for the lengths.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.operators.recurrent import LAYER_KINDS, layer_with_lengths
from glowbridge.frontend.pytorch.source_lines import calling_line

# These functions treat each row of a packed sequence's `data` alike, so padding does no harm.
_ROW_WISE = {"dropout", "linear", "embedding", "relu", "tanh", "sigmoid", "gelu", "to", "float"}
# PyTorch's own layers ask these of `data` and of `batch_sizes`.
_QUERIES = {"__get__", "dim", "size"}


@torch.library.custom_op("glowbridge::packed_layer", mutates_args=())
def _packed_layer(
    x: Tensor,
    lengths: Tensor,
    starts: Sequence[Tensor],
    params: Sequence[Tensor],
    kind: str,
    num_layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """Returns the padded outputs and the last states. It is only ever traced and translated."""
    raise NotImplementedError


@_packed_layer.register_fake
def _(x: Tensor, lengths: Tensor, starts: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    width = starts[0].shape[-1] * (2 if rest[-1] else 1)
    return [x.new_empty(*x.shape[:2], width), *map(torch.empty_like, starts)]


PACKED_LAYERS: dict[Any, Callable[..., Any]] = {
    torch.ops.glowbridge.packed_layer.default: layer_with_lengths
}


@dataclass(frozen=True)
class _Batch:
    lengths: Tensor
    steps: int  # the padded length


@dataclass(frozen=True)
class _TracedArray:
    """Stands for a NumPy array of lengths, which can only be passed on."""

    tensor: Tensor


class PackedTracingMode(TorchFunctionMode):
    """Replaces packing, unpacking and the recurrent layers between them during a trace."""

    def __init__(self) -> None:
        super().__init__()
        self._batches = WeakIdKeyDictionary()  # for each `batch_sizes`, its `_Batch`
        self._data = WeakIdKeyDictionary()
        self._numbers: dict[int, tuple[object, Tensor]] = {}  # by the id of each result of `item`

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_pack_padded_sequence":
            return self._pack(*args)
        # Older code passes `lengths.tolist()` or `lengths.numpy()`, which packing turns back.
        if name == "item":  # A traced `tolist` calls this for each element.
            number = func(*args)
            if isinstance(number, torch.SymInt):
                self._numbers[id(number)] = number, args[0].reshape(()).clone()
            return number
        if name == "numpy" and args[0].ndim == 1 and not args[0].is_floating_point():
            return _TracedArray(args[0].clone())
        if name == "as_tensor" and args and (tensor := self._tensor_behind(args[0])) is not None:
            args = (tensor, *args[1:])
        if name in _QUERIES or not any(map(self._is_packed, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if name == "_pad_packed_sequence":
            return self._unpack(*args)
        if name in LAYER_KINDS:
            return self._layer(name, *args)
        if name == "__getitem__" and args[0] in self._batches and type(args[1]) is int:
            if args[1] == 0:
                return len(self._batches[args[0]].lengths)
        elif name in _ROW_WISE and args[0] in self._data:
            return self._as_data(func(*args, **kwargs))
        raise ModelError(
            f"{calling_line()} calls {name} on a part of a PackedSequence, whose size depends on "
            "the lengths. Call pad_packed_sequence first"
        )

    def refuse_packed(self, results: Iterable[Tensor]) -> None:
        if any(map(self._is_packed, results)):
            raise ModelError(
                "forward returns a PackedSequence, whose size depends on the lengths. Return the "
                "result of pad_packed_sequence"
            )

    def _tensor_behind(self, item: object) -> Tensor | None:
        if isinstance(item, _TracedArray):
            return item.tensor
        if isinstance(item, list) and item and all(id(x) in self._numbers for x in item):
            return torch.stack([self._numbers[id(x)][1] for x in item])
        return None

    def _is_packed(self, item: object) -> bool:
        return isinstance(item, Tensor) and (item in self._data or item in self._batches)

    def _as_data(self, tensor: Tensor) -> Tensor:
        self._data[tensor] = None
        return tensor

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        batch_sizes = torch.zeros(len(x), dtype=torch.int64)
        self._batches[batch_sizes] = _Batch(lengths, len(x))
        return self._as_data(x.flatten(0, 1)), batch_sizes

    def _layer(
        self, kind: str, data: Tensor, batch_sizes: Tensor, hx: Any, params: Any, *settings: Any
    ) -> tuple[Tensor, ...]:
        _has_biases, num_layers, _dropout, _train, bidirectional = settings
        batch = self._batches[batch_sizes]
        x, starts = (
            torch.unflatten(data, 0, (batch.steps, -1)),
            list(hx) if kind == "lstm" else [hx],
        )
        y, *ends = _packed_layer(x, batch.lengths, starts, params, kind, num_layers, bidirectional)
        return self._as_data(y.flatten(0, 1)), *ends

    def _unpack(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total: int
    ) -> tuple[Tensor, Tensor]:
        batch = self._batches[batch_sizes]
        x = torch.unflatten(data, 0, (batch.steps, -1))
        if total > batch.steps:
            x = torch.cat([x, x.new_zeros(total - batch.steps, *x.shape[1:])])
        is_padding = torch.arange(total)[:, None] >= batch.lengths
        x = x.masked_fill(is_padding.reshape(total, -1, *[1] * (x.ndim - 2)), padding)
        return x.transpose(0, 1) if batch_first else x, batch.lengths

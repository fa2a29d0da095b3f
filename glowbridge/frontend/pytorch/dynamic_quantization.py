"""Replaces the layers of `quantize_dynamic`, which no exporter can write, with ones that export.

A linear layer or an embedding keeps PyTorch's arithmetic. A recurrent layer becomes a float one on
the same 8-bit weights: PyTorch also rounds its input and state, which a fused layer can't do.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic
from torch.utils._pytree import tree_map_only

RECURRENT_NOTICE = (
    "the recurrent layers of quantize_dynamic keep their 8-bit weights and read their input and "
    "state as floats, where PyTorch first rounds those. Results differ from PyTorch's by that "
    "rounding, which often comes to a few percent."
)

_decomposed = torch.ops.quantized_decomposed
_SMALLEST_SCALE = 6.1e-5  # PyTorch raises an activation's scale to this.
_REDUCED_LEVELS = 127
_LAYER_SETTINGS = ("num_layers", "batch_first", "bidirectional")
# For each recurrent class, its float class and the settings that it has beside its sizes.
_RECURRENT: dict[type, tuple[type[nn.Module], tuple[str, ...]]] = {
    dynamic.LSTM: (nn.LSTM, _LAYER_SETTINGS),
    dynamic.GRU: (nn.GRU, _LAYER_SETTINGS),
    dynamic.LSTMCell: (nn.LSTMCell, ()),
    dynamic.GRUCell: (nn.GRUCell, ()),
    dynamic.RNNCell: (nn.RNNCell, ("nonlinearity",)),
}
_QUANTIZED_WEIGHTS = "_glowbridge_quantized_weights"  # an attribute of a float recurrent layer
# While this is set, the quantized recurrent layers run, and it is applied to their arguments.
_BEFORE_ROUNDING: ContextVar[Callable[[torch.Tensor], torch.Tensor]] = ContextVar("before_rounding")


def is_dynamic(layer: nn.Module) -> bool:
    """Whether `with_exportable_layers` replaces this layer."""
    return type(layer) in (*_RECURRENT, dynamic.Linear, LinearReLU, quantized.Embedding)


def with_exportable_layers(module: nn.Module) -> nn.Module:
    """Returns a copy with each dynamic layer replaced, or the module itself if it has none."""
    replaced = {id(part): _exportable(part) for part in module.modules() if is_dynamic(part)}
    return copy.deepcopy(module, replaced) if replaced else module


def quantized_recurrent_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """The quantized form of each weight of the replaced recurrent layers, by parameter name."""
    return {
        f"{path}.{name}".lstrip("."): weight
        for path, part in module.named_modules(remove_duplicate=False)
        for name, weight in vars(part).get(_QUANTIZED_WEIGHTS, dict)().items()
    }


@contextlib.contextmanager
def pytorch_recurrent_kernels(*, perturbed: bool) -> Iterator[None]:
    """Makes each replaced recurrent layer run the quantized layer that it stands for.

    If `perturbed`, its arguments first move by up to half a level, so that they round differently.
    """
    generator = torch.Generator().manual_seed(0)

    def perturb(x: torch.Tensor) -> torch.Tensor:
        if not perturbed or not x.is_floating_point():
            return x
        level = (x.max().clamp(min=0) - x.min().clamp(max=0)) / _REDUCED_LEVELS
        return x + level * (torch.rand(x.shape, generator=generator) - 0.5)

    token = _BEFORE_ROUNDING.set(perturb)
    try:
        yield
    finally:
        _BEFORE_ROUNDING.reset(token)


def scales_and_zero_points(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A quantized matrix's scale and zero point for each row."""
    if weight.qscheme() == torch.per_tensor_affine:
        rows = weight.shape[:1]
        return torch.full(rows, weight.q_scale()), torch.full(rows, weight.q_zero_point())
    return weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()


def _exportable(layer: Any) -> nn.Module:
    if type(layer) in _RECURRENT:
        return _float_recurrent(layer)
    return (_Embedding if type(layer) is quantized.Embedding else _Linear)(layer).eval()


def _is_exporting() -> bool:
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


class _Linear(nn.Module):
    """Runs PyTorch's own layer, and spells out its arithmetic for an exporter."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._own, self._has_relu = layer.forward, type(layer) is LinearReLU
        # The x86 engines use 7 bits so that their 16-bit sums can't overflow, except in a layer
        # that was saved before they did.
        is_old = not self._has_relu and (layer.version or 0) < 4
        is_reduced = not is_old and torch.backends.quantized.engine != "qnnpack"
        self._levels = _REDUCED_LEVELS if is_reduced else 255
        weight, bias = layer.weight(), layer.bias()
        self.weight = nn.Buffer(weight.int_repr() if weight.is_quantized else weight)
        self.bias = None if bias is None else nn.Buffer(bias.detach())
        if weight.is_quantized:
            self.scales, self.zero_points = map(nn.Buffer, scales_and_zero_points(weight))

    def forward(self, x: torch.Tensor) -> Any:
        if not _is_exporting():
            return self._own(x)
        weight = self.weight
        if not weight.is_floating_point():  # With float16 weights, the input isn't rounded.
            per_row = self.scales, self.zero_points, 0, -128, 127, torch.int8
            x, weight = self._rounded(x), _decomposed.dequantize_per_channel(weight, *per_row)
        y = nn.functional.linear(x, weight, self.bias)
        return y.relu() if self._has_relu else y

    def _rounded(self, x: torch.Tensor) -> Any:
        low, high = x.min().clamp(max=0), x.max().clamp(min=0)
        scale = (high - low) / self._levels
        zero_point = (-low / scale.clamp(min=torch.finfo().tiny)).round()
        parameters = scale.clamp(min=_SMALLEST_SCALE), zero_point, 0, 255, torch.uint8
        levels = _decomposed.quantize_per_tensor.tensor(x, *parameters)
        return _decomposed.dequantize_per_tensor.tensor(levels, *parameters)


class _Embedding(nn.Module):
    """Runs PyTorch's own layer. Its export looks up the integers, and then dequantizes them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = layer.num_embeddings, layer.embedding_dim
        self._own, weight = layer.forward, layer.weight()
        scales, zero_points = (x.float()[:, None] for x in scales_and_zero_points(weight))
        # `int_repr` would leave 4-bit weights packed in pairs.
        levels = (weight.dequantize() / scales + zero_points).round().to(torch.uint8)
        self.weight, self.scales, self.zero_points = map(nn.Buffer, (levels, scales, zero_points))

    def forward(self, indices: torch.Tensor) -> Any:
        if not _is_exporting():
            return self._own(indices)
        tables = self.weight, self.scales, self.zero_points
        levels, scales, zero_points = (nn.functional.embedding(indices, x) for x in tables)
        return (levels.float() - zero_points) * scales


def _float_recurrent(own: Any) -> nn.Module:
    kind, names = _RECURRENT[type(own)]
    settings = {name: getattr(own, name) for name in ("input_size", "hidden_size", "bias", *names)}
    layer, weights = kind(**settings, device="meta").eval(), own.get_weight()
    tensors = {name: x for name, x in (weights | own.get_bias()).items() if x is not None}
    layer.load_state_dict({k: x.detach().dequantize() for k, x in tensors.items()}, assign=True)
    float_forward = layer.forward

    @functools.wraps(float_forward)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        if (edit := _BEFORE_ROUNDING.get(None)) is None:
            return float_forward(*arguments, **keywords)
        arguments, keywords = tree_map_only(torch.Tensor, edit, (arguments, keywords))
        return own(*arguments, **keywords)

    def quantized_weights() -> dict[str, torch.Tensor]:
        return {name: x for name, x in own.get_weight().items() if x.is_quantized}

    vars(layer).update({"forward": forward, _QUANTIZED_WEIGHTS: quantized_weights})
    return layer

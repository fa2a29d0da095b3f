"""What each PyTorch operator does to the real and imaginary parts of complex tensors.

The rules run on `torch.fx` proxies, so their arithmetic adds nodes to the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten


@dataclass(frozen=True)
class Complex:
    """A complex tensor or number. Each part is a proxy of a real tensor, or a float."""

    re: Any
    im: Any
    source: Any = None  # the tensor of pairs that the parts were selected from, if any

    @staticmethod
    def of(x: Any) -> "Complex":
        if isinstance(x, Complex):
            return x
        if isinstance(x, fx.Proxy):
            is_tensor = isinstance(x.node.meta["val"], torch.Tensor)
            return Complex(x, torch.zeros_like(x) if is_tensor else 0.0)  # type: ignore[arg-type]
        return Complex(float(x.real), float(x.imag))

    @staticmethod
    def of_pairs(pairs: Any) -> "Complex":
        return Complex(_aten.select.int(pairs, -1, 0), _aten.select.int(pairs, -1, 1), pairs)

    @property
    def parts(self) -> tuple[Any, Any]:
        return self.re, self.im

    def pairs(self) -> Any:
        return torch.stack(self.parts, -1) if self.source is None else self.source

    def conjugate(self) -> "Complex":
        return Complex(self.re, -self.im)

    def power(self) -> Any:
        return self.re * self.re + self.im * self.im

    def abs(self) -> Any:
        return torch.sqrt(self.power())

    def angle(self) -> Any:
        return torch.atan2(self.im, self.re)


def _is_real(x: Any) -> bool:
    return not isinstance(x, Complex | complex)


def _product(multiply: Callable[[Any, Any], Any], a: Any, b: Any) -> Complex:
    """Applies a function that is linear in each of its two operands."""
    if _is_real(a):
        return Complex(*(multiply(a, part) for part in Complex.of(b).parts))
    if _is_real(b):
        return Complex(*(multiply(part, b) for part in Complex.of(a).parts))
    a, b = Complex.of(a), Complex.of(b)
    re = multiply(a.re, b.re) - multiply(a.im, b.im)
    return Complex(re, multiply(a.re, b.im) + multiply(a.im, b.re))


def _multiply(a: Any, b: Any) -> Complex:
    return _product(lambda x, y: x * y, a, b)


def _divide(a: Any, b: Any, rounding_mode: None = None) -> Complex:
    if _is_real(b):
        return Complex(*(part / b for part in Complex.of(a).parts))
    if isinstance(b, complex):
        return _multiply(a, 1 / b)
    # Scaling keeps the squares from overflowing or vanishing.
    scale = torch.maximum(torch.abs(b.re), torch.abs(b.im))
    b = _divide(b, scale)
    return _divide(_multiply(a, b.conjugate()), b.power() * scale)


def _polar(magnitude: Any, angle: Any) -> Complex:
    return Complex(magnitude * torch.cos(angle), magnitude * torch.sin(angle))


def _power(z: Any, exponent: Any) -> Any:
    if not (isinstance(z, Complex) and _is_real(exponent)):
        return NotImplemented
    if isinstance(exponent, int | float) and exponent == 2:
        return _multiply(z, z)
    return _polar(z.abs() ** exponent, z.angle() * exponent)


def _sign(z: Complex) -> Complex:
    magnitude = z.abs()
    return _divide(z, torch.where(magnitude == 0, 1.0, magnitude))


def _ones_like(z: Any, dtype: torch.dtype | None = None, **_placement: object) -> Any:
    ones = torch.ones_like(Complex.of(z).re, dtype=dtype and dtype.to_real())
    return ones if dtype and not dtype.is_complex else Complex.of(ones)


def _einsum(equation: str, operands: Sequence[Any], **options: Any) -> Any:
    for i, z in enumerate(operands):
        if isinstance(z, Complex):
            a, b = (
                _einsum(equation, [*operands[:i], part, *operands[i + 1 :]], **options)
                for part in z.parts
            )
            return Complex(a, b) if _is_real(a) else Complex(a.re - b.im, a.im + b.re)
    return _aten.einsum.default(equation, list(operands), **options)


def _linear_layer(x: Any, weight: Any, bias: Any = None) -> Complex:
    y = _product(_aten.linear.default, x, weight)
    return y if bias is None else Complex(y.re + bias.re, y.im + bias.im)


def _stft(x: Any, *arguments: Any, **keywords: Any) -> Any:
    """ONNX's STFT is exported only for a real signal and window."""
    names = (argument.name for argument in _aten.stft.default._schema.arguments[1:])
    options = dict(zip(names, arguments, strict=False)) | keywords
    if _is_real(x) or not _is_real(options.get("window")):
        return NotImplemented
    options.update(onesided=False, return_complex=True)
    spectra = (_aten.stft.default(part, **options) for part in x.parts)
    a, b = (Complex.of_pairs(torch.view_as_real(z)) for z in spectra)
    return Complex(a.re - b.im, a.im + b.re)


RULES: dict[Any, Callable[..., Any]] = {
    _aten.view_as_real: Complex.pairs,
    _aten.view_as_complex: Complex.of_pairs,
    _aten.complex: lambda re, im: Complex(re + torch.zeros_like(im), im + torch.zeros_like(re)),
    _aten.polar: _polar,
    _aten.ones_like: _ones_like,
    **dict.fromkeys((_aten._conj, _aten.conj_physical, _aten._conj_physical), Complex.conjugate),
    _aten.abs: Complex.abs,
    _aten.angle: Complex.angle,
    _aten.sgn: _sign,
    _aten.mul: _multiply,
    _aten.div: _divide,
    _aten.reciprocal: lambda z: _divide(1.0, z),
    _aten.pow: _power,
    _aten.square: lambda z: _power(z, 2),
    _aten.sqrt: lambda z: _power(z, 0.5),
    _aten.exp: lambda z: _polar(torch.exp(z.re), z.im),
    _aten.log: lambda z: Complex(torch.log(z.abs()), z.angle()),
    **dict.fromkeys((_aten.matmul, _aten.mm, _aten.bmm), lambda a, b: _product(torch.matmul, a, b)),
    _aten.linear: _linear_layer,
    _aten.einsum: _einsum,
    _aten.stft: _stft,
}

# These treat the two parts alike. Their arguments with the names in `_DATA` are split.
_LINEAR = """add sub rsub neg sum mean cumsum view _unsafe_view reshape permute transpose t squeeze
    unsqueeze expand repeat slice select unfold diagonal flip roll index index_select gather split
    split_with_sizes unbind cat stack pad constant_pad_nd where masked_fill fill copy slice_scatter
    select_scatter index_put clone alias detach lift_fresh_copy _to_copy zeros zeros_like new_zeros
    empty empty_like new_empty full full_like scalar_tensor sym_size"""
_DATA = {"self", "other", "tensors", "src", "value", "values", "fill_value", "s"}


def linear_rule(
    call: Callable[..., fx.Proxy], target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Complex | None:
    """Applies an operator to each part, or returns None if that is not what it computes."""
    names = [argument.name for argument in target._schema.arguments]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    is_linear = target.overloadpacket.__name__ in _LINEAR.split() and target is not _aten.view.dtype
    if not is_linear or given.get("dtype") is torch.bool or not _is_real(given.get("alpha")):
        return None

    def part(name: str, value: Any, index: int) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        if name not in _DATA or value is None:
            return value
        if isinstance(value, list | tuple):
            return [Complex.of(x).parts[index] for x in value]
        return Complex.of(value).parts[index]

    def apply(index: int) -> fx.Proxy:
        values = [part(name, value, index) for name, value in zip(names, args, strict=False)]
        return call(target, *values, **{name: part(name, x, index) for name, x in kwargs.items()})

    return Complex(apply(0), apply(1))

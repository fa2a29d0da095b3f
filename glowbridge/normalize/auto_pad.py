"""Replaces `auto_pad` with explicit padding where ONNX's tools disagree on what it means.

The specification, ONNX Runtime and ONNX's shape inference can each give a convolution or a pool a
different shape. The explicit form means the same to all of them, and to both back ends. Flattening
calls this on each node, before its shape is inferred.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from glowbridge.core.strings import format_shape
from glowbridge.graph.builder import Builder
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import SHAPE_AS_DECLARED, describe_layer
from glowbridge.graph.traits import Trait, has_trait, weights_shape
from glowbridge.graph.values import input_shape, integers, name_of
from glowbridge.graph.windows import Window, auto_pad, set_pads, split_padding
from glowbridge.normalize.open_padding import pad_open_axes

Convention = Literal["specification", "runtime", "inference"]

_TOOLS: dict[Convention, str] = {
    "specification": "by the ONNX specification",
    "runtime": "in ONNX Runtime",
    "inference": "by ONNX's shape inference",
}


@dataclass(frozen=True)
class _Axis:
    """One spatial axis of a layer's input, and the window along it."""

    size: int
    window: Window
    output_padding: int

    def same_padding(self, span: int) -> int:
        """Returns the padding that gives one window per stride; negative if input is left over."""
        stride = self.window.stride
        return (math.ceil(self.size / stride) - 1) * stride + span - self.size

    def windows(self, padding: int, ceil_mode: bool) -> int:
        """Returns how many windows fit into the axis with this much padding."""
        count = (self.size + padding - self.window.span()) / self.window.stride + 1
        return math.ceil(count) if ceil_mode else math.floor(count)


@dataclass(frozen=True)
class _Padding:
    """The output size and the padding that one convention gives each spatial axis."""

    sizes: tuple[int, ...]
    padding: tuple[int, ...]  # This is the sum of both ends.
    ceil_mode: bool = False


@dataclass
class AutoPads:
    """Pads each layer by the convention that `chosen` has for it, or else by the specification."""

    chosen: Mapping[str, Convention] = field(default_factory=dict)
    # For each layer so far, the conventions whose shape differs from the specification's.
    alternatives: dict[str, list[Convention]] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)

    def make_explicit(self, builder: Builder, node: ir.Node) -> None:
        """Rewrites the node's `auto_pad` if it is ambiguous, and records the alternatives."""
        has_window = not node.domain and has_trait(node, Trait.POOL | Trait.CONVOLUTION)
        mode = (has_window and auto_pad(node)) or "NOTSET"
        axes = _axes(node) if mode in ("VALID", "SAME_UPPER", "SAME_LOWER") else []
        if lengths_in(axis.size for axis in axes):
            pad_open_axes(builder, node, mode, [axis.window for axis in axes])
            return
        if not axes or not (readings := _paddings(node, mode, axes)):
            return
        name, standard = name_of(node), readings["specification"]
        others = {tool: r for tool, r in readings.items() if r.sizes != standard.sizes}
        reading = others.get(self.chosen.get(name, "specification"), standard)
        if others:
            self.alternatives[name] = [*others]
            shapes: dict[Convention, _Padding] = {"specification": standard, **others}
            found = ", ".join(f"{format_shape(r.sizes)} {_TOOLS[t]}" for t, r in shapes.items())
            followed = "the specification" if reading is standard else "the model's own shapes"
            self.notices[name] = (
                f"the size of the result of {describe_layer(node)} is {found}; "
                f"the bundle follows {followed} and gives {format_shape(reading.sizes)}."
            )
        elif has_trait(node, Trait.POOL) and mode != "VALID" and _is_dilated(axes):
            self.notices[name] = (
                f"ONNX Runtime pads {describe_layer(node)} as if it had no dilations; "
                "the bundle follows the specification."
            )
        if reading is not standard:
            node.metadata_props[SHAPE_AS_DECLARED] = "true"
        _rewrite(builder, node, mode, axes, reading)


def _is_dilated(axes: Sequence[_Axis]) -> bool:
    return any(axis.window.span() > axis.window.taps for axis in axes)


def _axes(node: ir.Node) -> list[_Axis]:
    """Returns the spatial axes, or none if the attributes are invalid, which inference reports."""
    sizes = input_shape(node)[2:]
    if has_trait(node, Trait.POOL):
        taps = node.attributes.get_ints("kernel_shape", ())
    else:
        taps = weights_shape(node)[2:]
    strides, dilations, extras = (
        node.attributes.get_ints(name) or [default] * len(sizes)
        for name, default in (("strides", 1), ("dilations", 1), ("output_padding", 0))
    )
    columns = sizes, taps, strides, dilations, extras
    if {*map(len, columns)} != {len(sizes)} or min((*taps, *strides, *dilations), default=0) < 1:
        return []
    return list(map(_Axis, sizes, map(Window, taps, strides, dilations), extras))


def _paddings(node: ir.Node, mode: str, axes: Sequence[_Axis]) -> dict[Convention, _Padding]:
    """Returns each convention's padding, or nothing if all the tools agree on the layer."""
    if node.op_type == "ConvTranspose":
        is_sized = mode == "VALID" or node.attributes.get_ints("output_shape")
        return {} if is_sized else _transposed_paddings(axes)
    is_pool, ceil_mode = has_trait(node, Trait.POOL), bool(node.attributes.get_int("ceil_mode", 0))
    needed = [0 if mode == "VALID" else a.same_padding(a.window.span()) for a in axes]
    is_dilated = mode != "VALID" and _is_dilated(axes)
    # ONNX Runtime takes negative padding literally, where it shifts the windows or is refused.
    if not (ceil_mode or is_dilated or min(needed) < (0 if is_pool else -1)):
        return {}
    padding = tuple(max(amount, 0) for amount in needed)
    sizes = tuple(a.windows(p, ceil_mode=False) for a, p in zip(axes, padding, strict=True))
    readings: dict[Convention, _Padding] = {"specification": _Padding(sizes, padding)}
    if is_pool and (runtime := _pool_in_runtime(mode, axes, ceil_mode)):
        readings["runtime"] = runtime
    return readings


def _pool_in_runtime(mode: str, axes: Sequence[_Axis], ceil_mode: bool) -> _Padding | None:
    """ONNX Runtime pads as if there were no dilations, and applies `ceil_mode` in every mode."""
    sizes, padding = [], []
    for axis in axes:
        amount = 0 if mode == "VALID" else axis.same_padding(axis.window.taps)
        count = axis.windows(amount, ceil_mode)
        if count < 1 or amount < -1 or count != axis.windows(max(amount, 0), ceil_mode):
            return None  # No explicit padding gives the shape that ONNX Runtime does.
        before, _ = split_padding(max(amount, 0), mode)
        starts_in_padding = (count - 1) * axis.window.stride >= axis.size + before
        sizes.append(count - starts_in_padding)
        padding.append(max(amount, 0))
    return _Padding(tuple(sizes), tuple(padding), ceil_mode)


def _transposed_paddings(axes: Sequence[_Axis]) -> dict[Convention, _Padding]:
    """The specification asks for `size * stride` results, even if that takes negative padding."""

    def reading(padding: Sequence[int]) -> _Padding:
        whole = [a.window.span(a.size) + a.output_padding for a in axes]
        return _Padding(tuple(n - p for n, p in zip(whole, padding, strict=True)), tuple(padding))

    needed = [a.window.span() + a.output_padding - a.window.stride for a in axes]
    readings: dict[Convention, _Padding] = {
        "specification": reading(needed),
        "runtime": reading([max(amount, 0) for amount in needed]),
        "inference": reading([max(a.window.span() - a.window.stride, 0) for a in axes]),
    }
    if readings["inference"] == readings["runtime"]:
        del readings["inference"]
    return readings if len({*readings.values()}) > 1 else {}


def _rewrite(
    builder: Builder, node: ir.Node, mode: str, axes: Sequence[_Axis], reading: _Padding
) -> None:
    ends = (split_padding(p, mode) for p in reading.padding)
    befores, afters = map(list, zip(*ends, strict=True))
    if node.op_type == "ConvTranspose":
        # Negative padding adds outputs. At the start, one more input of zero makes room for them.
        added = [int(before < 0) for before in befores]
        if any(added):
            amounts = integers([0, 0, *added, 0, 0, *[0] * len(axes)])
            node.replace_input_with(0, builder.op("Pad", node.inputs[0], amounts))
        befores = [b + a.window.stride * n for b, a, n in zip(befores, axes, added, strict=True)]
        extras = [a.output_padding - min(after, 0) for a, after in zip(axes, afters, strict=True)]
        node.attributes.add(ir.AttrInt64s("output_padding", extras))
        afters = [max(after, 0) for after in afters]
    if not reading.ceil_mode:
        node.attributes.pop("ceil_mode", None)
    set_pads(node, befores + afters)

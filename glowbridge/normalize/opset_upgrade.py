"""Rewrites an operator of an older opset into its opset 21 form, during flattening.

Most revisions only add types, or options whose defaults keep the old behaviour. The others have a
rule here. Any old form that is left fails the check against the new schema, and is refused.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.editor import detach, set_operand
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.schemas import BASE_OPSET, Refusal, shape_mismatch
from glowbridge.graph.traits import Trait, operators_with
from glowbridge.graph.values import constant, dtype_of, input_shape, integers, operand, required

# Edits the node in place and returns None, or builds and returns the values that replace it.
_Rewrite = Callable[[Builder, ir.Node], list[ir.Value] | None]


class Rule(NamedTuple):
    before: int  # The rule applies to the opsets below this one.
    rewrite: _Rewrite


def upgrade(builder: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Brings the node to opset 21 or later in place, or returns the values that replace it."""
    if node.domain:
        return None
    version = node.version or 0
    node.version = max(version, BASE_OPSET)
    for rule in RULES.get(node.op_type, ()):
        if version < rule.before and (results := rule.rewrite(builder, node)) is not None:
            detach(node)
            return results
    return None


def _data(node: ir.Node) -> ir.Value:
    return required(node.inputs[0])


def _to_operands(*names: str) -> _Rewrite:
    """Makes a rule that turns attributes into inputs 1, 2, and so on.

    A single float takes the type of the data.
    """

    def rewrite(_builder: Builder, node: ir.Node) -> None:
        for index, name in enumerate(names, start=1):
            attribute = node.attributes.pop(name, None)
            if attribute is None or np.size(attribute.value) == 0:
                continue
            if attribute.type == ir.AttributeType.FLOAT:
                with np.errstate(over="ignore"):
                    value = constant(attribute.value, dtype_of(_data(node)))
            elif attribute.type == ir.AttributeType.FLOATS:
                value = constant(attribute.value, np.float32)
            else:
                value = integers(np.ravel(attribute.value))
            set_operand(node, index, value)

    return rewrite


def _softmax(builder: Builder, node: ir.Node) -> list[ir.Value] | None:
    """The old form treats all the axes from `axis` on as one."""
    shape = input_shape(node)
    axis = node.attributes.get_int("axis", 1)
    if not -len(shape) <= axis < len(shape):
        raise shape_mismatch(node.inputs, f"it has no axis {axis}")
    long_axes = [index for index in range(axis % len(shape), len(shape)) if shape[index] != 1]
    if len(long_axes) <= 1:
        node.attributes.add(ir.AttrInt64("axis", long_axes[0] if long_axes else len(shape) - 1))
        return None
    rows = builder.op("Flatten", _data(node), axis=axis)
    return [builder.reshape(builder.op(node.op_type, rows, axis=1), shape)]


def _resize_10(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """The old nearest mode rounds down where an axis grows, and up where it shrinks."""
    scales = constant_of(operand(node, 1))
    if scales is None:
        raise Refusal("its scales are not constant", "Fix the input that holds them with --const")
    mode = node.attributes.get_string("mode", "nearest").replace("bilinear", "linear")
    stages = {"floor": scales}
    if mode == "nearest" and (scales < 1).any():
        stages = {"ceil": np.minimum(scales, 1), "floor": np.maximum(scales, 1)}
    result = _data(node)
    for rounding, factors in stages.items():
        if (factors != 1).any():
            result = builder.op(
                "Resize",
                *(result, None, constant(factors)),
                mode=mode,
                nearest_mode=rounding,
                coordinate_transformation_mode="asymmetric",
            )
    return [result]


def _resize_11(_builder: Builder, node: ir.Node) -> None:
    """An empty tensor used to stand for an absent input, and one coordinate mode was removed."""
    for index, value in enumerate(node.inputs):
        if index and value is not None and shape_of(value) == (0,):
            node.replace_input_with(index, None)
    attributes = node.attributes
    if attributes.get_string("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        mode = attributes.get_string("mode", "nearest")
        if (mode, attributes.get_string("nearest_mode")) != ("nearest", "floor"):
            raise Refusal(
                "tf_half_pixel_for_nn has an equivalent only for nearest neighbours rounded down",
                "Export the model with opset 13 or later",
            )
        attributes.add(ir.AttrString("coordinate_transformation_mode", "half_pixel"))
        attributes.add(ir.AttrString("nearest_mode", "round_prefer_ceil"))


def _equal_split(_builder: Builder, node: ir.Node) -> None:
    if operand(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


def _scatter(_builder: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


def _spatial_batch_norm(_builder: Builder, node: ir.Node) -> None:
    spatial = node.attributes.pop("spatial", None)
    if spatial is not None and not spatial.value and len(input_shape(node)) > 2:
        raise Refusal("spatial=0 has no later equivalent", "Export the model with opset 9 or later")


def _inference_batch_norm(_builder: Builder, node: ir.Node) -> None:
    if len(node.outputs) > 1:
        raise Refusal("it is in training mode", "Export the model in evaluation mode")


def _grid_sample(_builder: Builder, node: ir.Node) -> None:
    mode = node.attributes.get_string("mode", "bilinear")
    node.attributes.add(ir.AttrString("mode", mode.removeprefix("bi")))


def _dft(_builder: Builder, node: ir.Node) -> None:
    axis = node.attributes.pop("axis", ir.AttrInt64("axis", 1))
    set_operand(node, 2, constant(axis.value, np.int64))


def _roi_align(_builder: Builder, node: ir.Node) -> None:
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


def _group_norm(builder: Builder, node: ir.Node) -> None:
    """Scale and bias had one element for each group; now they have one for each channel."""
    groups, channels = node.attributes.get_int("num_groups", 1), input_shape(node)[1]
    group_of_channel = integers(np.arange(channels) * groups // channels)
    for index in (1, 2):
        node.replace_input_with(index, builder.op("Gather", node.inputs[index], group_of_channel))


def _pool(_builder: Builder, node: ir.Node) -> None:
    """Runtimes drop a last window that starts in the padding, but only opset 22 specifies that."""
    if node.attributes.get_int("ceil_mode", 0):
        node.version = 22


def _to_scalars(*indices: int) -> _Rewrite:
    """Runtimes take a list of one number for a scalar, and ONNX's own definitions rely on it."""

    def rewrite(builder: Builder, node: ir.Node) -> None:
        for index in indices:
            if (value := operand(node, index)) is not None:
                node.replace_input_with(index, builder.reshape(value, ()))

    return rewrite


def _stft(builder: Builder, node: ir.Node) -> None:
    """PyTorch writes a real signal without its last axis of one, and runtimes take that."""
    shape = input_shape(node)
    if len(shape) == 2:
        node.replace_input_with(0, builder.reshape(_data(node), (*shape, 1)))


def _pad_axes(builder: Builder, node: ir.Node) -> None:
    """The axes may be int32, which shape inference can't read."""
    if (axes := operand(node, 3)) is not None and axes.dtype == ir.DataType.INT32:
        node.replace_input_with(3, builder.op("Cast", axes, to=ir.DataType.INT64))


def _hidden_size(_builder: Builder, node: ir.Node) -> None:
    """The attribute is optional, but shape inference needs it."""
    if "hidden_size" not in node.attributes and (shape := input_shape(node, 2)):
        node.attributes.add(ir.AttrInt64("hidden_size", shape[-1]))


_ALWAYS = 1 << 30  # As a rule's `before`, this is above every opset.


def _clip_bounds(limited_by: np.dtype | None) -> _Rewrite:
    """An absent bound is the largest finite float of `limited_by`, or else of the data's type."""

    def rewrite(_builder: Builder, node: ir.Node) -> None:
        dtype = dtype_of(_data(node))
        if dtype.kind != "f":
            return
        limits = np.finfo(dtype if limited_by is None else limited_by)
        for index, bound in ((1, limits.min), (2, limits.max)):
            if operand(node, index) is None:
                with np.errstate(over="ignore"):
                    set_operand(node, index, constant(bound, dtype))

    return rewrite


RULES: dict[str, tuple[Rule, ...]] = {
    "BatchNormalization": (Rule(9, _spatial_batch_norm), Rule(14, _inference_batch_norm)),
    "Clip": (
        Rule(11, _to_operands("min", "max")),
        Rule(11, _clip_bounds(np.dtype(np.float32))),
        Rule(_ALWAYS, _clip_bounds(None)),
    ),
    "DFT": (Rule(20, _dft), Rule(_ALWAYS, _to_scalars(1, 2))),
    "Dropout": (Rule(12, _to_operands("ratio")),),
    "GridSample": (Rule(20, _grid_sample),),
    "GroupNormalization": (Rule(21, _group_norm),),
    "Pad": (Rule(11, _to_operands("pads", "value")), Rule(_ALWAYS, _pad_axes)),
    "Range": (Rule(_ALWAYS, _to_scalars(0, 1, 2)),),
    "Resize": (Rule(11, _resize_10), Rule(_ALWAYS, _resize_11)),
    "RoiAlign": (Rule(16, _roi_align),),
    "STFT": (Rule(_ALWAYS, _stft), Rule(_ALWAYS, _to_scalars(1, 3))),
    "Scatter": (Rule(_ALWAYS, _scatter),),
    "Slice": (Rule(10, _to_operands("starts", "ends", "axes")),),
    "Split": (Rule(13, _to_operands("split")), Rule(18, _equal_split)),
    "Squeeze": (Rule(13, _to_operands("axes")),),
    "TopK": (Rule(10, _to_operands("k")),),
    "Unsqueeze": (Rule(13, _to_operands("axes")),),
    "Upsample": (Rule(9, _to_operands("scales")), Rule(_ALWAYS, _resize_10)),
    **dict.fromkeys(operators_with(Trait.REDUCTION), (Rule(18, _to_operands("axes")),)),
    "ReduceSum": (Rule(13, _to_operands("axes")),),  # It changed before the other reductions.
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (Rule(13, _softmax),)),
    **dict.fromkeys(operators_with(Trait.POOL), (Rule(22, _pool),)),
    **dict.fromkeys(sorted(RECURRENT_OPERATORS), (Rule(_ALWAYS, _hidden_size),)),
}

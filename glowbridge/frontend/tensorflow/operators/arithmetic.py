"""Rules for the TensorFlow Lite operators that compute."""

import math
import shlex

import onnx
from tensorflow.lite.python import schema_py_generated as schema

from glowbridge.frontend.tensorflow.operators.registry import Layer, rule
from glowbridge.graph.schemas import Refusal

_MIN_NORM = 1e-6  # L2_NORMALIZATION divides by at least this.


@rule("FULLY_CONNECTED")
def _fully_connected(layer: Layer) -> None:
    """Flattens the input, since tf2onnx drops the bias if it has to do that itself."""
    depth = layer.operands[1].shape[-1]
    if not layer.options.keepNumDims and layer.operands[0].shape[1:] != [depth]:
        layer.replace_input(0, layer.reshape(layer.inputs[0], -1, depth))
    layer.node.set_attr("keep_num_dims", 1)
    # With this, tf2onnx would round the input of a hybrid layer in a way of its own.
    layer.node.set_attr("asymmetric_quantize_inputs", 0)


@rule("TRANSPOSE_CONV")
def _transpose_conv(layer: Layer) -> list[str] | None:
    """tf2onnx gives negative pads for a result that is larger than the windows reach."""
    if (shape := layer.contents(0)) is None:
        return None
    options, x = layer.options, layer.operands[2]
    strides, kernel = (options.strideH, options.strideW), layer.operands[1].shape[1:3]
    before, after = [], []
    for length, wanted, stride, size in zip(x.shape[1:3], shape[1:3], strides, kernel, strict=True):
        reach = (length - 1) * stride + size
        before.append(max(reach - wanted, 0) // 2 if options.padding == schema.Padding.SAME else 0)
        after.append(int(reach - before[-1] - wanted))
    if min(after) >= 0:
        return None
    y = layer.op(
        "ConvTranspose",
        layer.op("Transpose", layer.inputs[2], perm=[0, 3, 1, 2]),
        layer.op("Transpose", layer.inputs[1], perm=[3, 0, 1, 2]),
        *([layer.inputs[3]] if 3 in layer.inputs else []),
        strides=strides,
        pads=[*map(int, before), *(max(pad, 0) for pad in after)],
        output_padding=[max(-pad, 0) for pad in after],
    )
    return [layer.activate(layer.op("Transpose", y, perm=[0, 2, 3, 1]))]


@rule("SOFTMAX")
def _softmax(layer: Layer) -> list[str] | None:
    """tf2onnx multiplies the result by `beta`, which belongs on the input."""
    if layer.options.beta == 1:
        return None
    scaled = layer.op("Mul", layer.inputs[0], layer.constant(layer.options.beta))
    return [layer.op("Softmax", scaled, axis=-1)]


@rule("RELU_N1_TO_1", "RELU_0_TO_1")
def _clamp(layer: Layer) -> list[str]:
    return [layer.clip(layer.inputs[0], 0 if layer.kind == "RELU_0_TO_1" else -1, 1)]


@rule("GELU")
def _gelu(layer: Layer) -> list[str]:
    x, op, constant = layer.inputs[0], layer.op, layer.constant
    if layer.options and layer.options.approximate:
        cubic = op("Add", x, op("Mul", op("Mul", op("Mul", x, x), x), constant(0.044715)))
        curve = op("Tanh", op("Mul", cubic, constant(math.sqrt(2 / math.pi))))
    else:
        curve = op("Erf", op("Div", x, constant(math.sqrt(2))))
    return [op("Mul", op("Mul", x, op("Add", curve, constant(1))), constant(0.5))]


@rule("L2_NORMALIZATION")
def _l2_normalization(layer: Layer) -> list[str]:
    x = layer.inputs[0]
    norm = layer.op("ReduceL2", x, axes=[-1], keepdims=1)
    return [layer.op("Div", x, layer.op("Max", norm, layer.constant(_MIN_NORM)))]


@rule("L2_POOL_2D")
def _l2_pool(layer: Layer) -> list[str]:
    """This is the root of the mean square, where ONNX's LpPool takes the root of the sum."""
    options, x = layer.options, layer.op("Transpose", layer.inputs[0], perm=[0, 3, 1, 2])
    mean = layer.op(
        "AveragePool",
        layer.op("Mul", x, x),
        kernel_shape=[options.filterHeight, options.filterWidth],
        strides=[options.strideH, options.strideW],
        auto_pad="SAME_UPPER" if options.padding == schema.Padding.SAME else "VALID",
    )
    return [layer.activate(layer.op("Transpose", layer.op("Sqrt", mean), perm=[0, 2, 3, 1]))]


@rule("TFLite_Detection_PostProcess")
def _detection_post_process(layer: Layer) -> None:
    """tf2onnx's form has shapes that depend on the data, which this operator's don't."""
    ends = (shlex.quote(layer.operands[place].name.decode()) for place in (0, 1))
    raise Refusal(
        "decoding boxes and suppressing overlaps is not supported",
        "To get the raw boxes and scores, pass " + " ".join(f"--output-tensor {x}" for x in ends),
    )


@rule("FLOOR_DIV", "FLOOR_MOD")
def _floor_division(layer: Layer) -> list[str]:
    """The remainder has the divisor's sign. ONNX's Mod gives that only for integers."""
    a, b, op = layer.inputs[0], layer.inputs[1], layer.op
    if layer.graph.get_dtype(a) != onnx.TensorProto.FLOAT:
        remainder = op("Mod", a, b)
        return [remainder if layer.kind == "FLOOR_MOD" else op("Div", op("Sub", a, remainder), b)]
    if layer.kind == "FLOOR_DIV":
        return [op("Floor", op("Div", a, b))]
    remainder = op("Mod", a, b, fmod=1)
    signs_differ = op("Less", op("Mul", remainder, op("Sign", b)), layer.constant(0))
    return [op("Where", signs_differ, op("Add", remainder, b), remainder)]

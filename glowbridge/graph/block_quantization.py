"""The graph form of activations that are quantized at run time, in blocks along their last axis.

It is standard ONNX, so any runtime can run it as a reference:

    peak = ReduceMax(Abs(Reshape(x, [..., blocks, block])), axis=-1)
    scale = Max(peak * (1 / 127), 2^-100)
    x = DequantizeLinear(QuantizeLinear(x, scale), scale)    # int8, with a `block_size`

The built-in back end multiplies such activations by 8-bit or 4-bit weights in integers.
"""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.editor import insert_after, new_node
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.values import constant, dtype_of, integers, integers_of, operand, required

SMALLEST_BLOCK = 32  # Every block is a multiple of this.
_LARGEST_BLOCK = 4096
# `quantize_blocks.hpp` has these two numbers too.
_LEVEL = np.float32(1) / np.float32(127)
_LEAST_SCALE = np.float32(2.0**-100)


def quantize_input(product: ir.Node, block: int = SMALLEST_BLOCK) -> bool:
    """Makes a MatMul or Gemm quantize its first input, and returns whether its shapes allow that.

    The product runs in integers if its weights are a quantized matrix with a scale for each column,
    or for each multiple of `block` rows of a column. 4-bit weights need the smallest block.
    """
    x, weights = map(required, product.inputs[:2])
    is_plain = len(shape_of(weights)) == 2 and not product.attributes.get_int("transA", 0)
    if not is_plain or x.graph is not product.graph or not _can_split(x, block):
        return False
    made = (node for node in x.consumers() if block_of(node) == block)
    shared = [after for node in made for after in node.outputs[0].consumers()]
    product.replace_input_with(0, shared[0].outputs[0] if shared else _insert(x, block, product))
    return True


def _can_split(x: ir.Value, block: int) -> bool:
    if x.const_value is not None or dtype_of(x) != np.float32:
        return False
    if shape_of(x) in ((), (block,)):  # ONNX Runtime takes one scale in a vector for a scalar.
        return False
    depth = shape_of(x)[-1]
    is_allowed = 0 < block <= _LARGEST_BLOCK and block % SMALLEST_BLOCK == 0
    return is_allowed and type(depth) is int and depth > 0 and depth % block == 0


def _insert(x: ir.Value, block: int, product: ir.Node) -> ir.Value:
    shape, nodes = shape_of(x), list[ir.Node]()
    blocks = (*shape[:-1], shape[-1] // block)

    def add(operator: str, *operands: ir.Value, to: tuple[int, ...], **attributes: int) -> ir.Value:
        dtype = ir.DataType(attributes.get("output_dtype", ir.DataType.FLOAT))
        name = f"{product.name}/input/{operator}"
        nodes.append(new_node(operator, operands, name, to, dtype, **attributes))
        return nodes[-1].outputs[0]

    # A size of 0 keeps the input's, which may be known only at run time.
    sizes = integers([*[0] * (len(shape) - 1), blocks[-1], block])
    magnitudes = add("Abs", add("Reshape", x, sizes, to=(*blocks, block)), to=(*blocks, block))
    peak = add("ReduceMax", magnitudes, integers([len(shape)]), to=blocks, keepdims=0)
    scale = add(
        "Max", add("Mul", peak, constant(_LEVEL), to=blocks), constant(_LEAST_SCALE), to=blocks
    )
    layout = {"axis": len(shape) - 1, "block_size": block}
    levels = add("QuantizeLinear", x, scale, to=shape, output_dtype=int(ir.DataType.INT8), **layout)
    result = add("DequantizeLinear", levels, scale, to=shape, **layout)
    insert_after(x, nodes)
    return result


def block_of(node: ir.Node) -> int | None:
    """Returns the block size if the node is the QuantizeLinear of this form, and otherwise None."""
    if node.op_type != "QuantizeLinear" or operand(node, 2) is not None:
        return None
    x, block = required(node.inputs[0]), node.attributes.get_int("block_size", 0)
    if dtype_of(node.outputs[0]) != np.int8 or not _can_split(x, block):
        return None
    shape, value, before = shape_of(x), node.inputs[1], {}
    for operator in ("Max", "Mul", "ReduceMax", "Abs", "Reshape"):
        if (step := required(value).producer()) is None or step.op_type != operator:
            return None
        before[operator], value = step, step.inputs[0]
    is_match = (
        value is x
        and node.attributes.get_int("axis", 1) in (-1, len(shape) - 1)
        and not node.attributes.get_int("precision", 0)
        and _has_operand(before["Max"], _LEAST_SCALE)
        and _has_operand(before["Mul"], _LEVEL)
        and integers_of(operand(before["ReduceMax"], 1)) in ([-1], [len(shape)])
        and shape_of(before["Reshape"].outputs[0]) == (*shape[:-1], shape[-1] // block, block)
    )
    return block if is_match else None


def _has_operand(node: ir.Node, number: np.float32) -> bool:
    content = constant_of(node.inputs[1]) if len(node.inputs) == 2 else None
    return content is not None and content.shape == () and bool(content == number)

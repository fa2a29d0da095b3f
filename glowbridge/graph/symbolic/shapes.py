"""The shape rules for nodes whose inputs have open axes, or whose shape operands are lengths.

ONNX's own inference copies an open axis from an input to an output, but it computes no new one, and
it assumes that sizes fit where it can't tell. So each operator needs an entry here that says how
to complete its work. An operator without one is refused, which is always safe.
"""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from glowbridge.graph.lengths import (
    Extent,
)
from glowbridge.graph.network import shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.symbolic import layers, movement
from glowbridge.graph.symbolic.conditions import (
    broadcast,
    cannot_pass,
)
from glowbridge.graph.symbolic.operands import (
    Shape,
    input_shapes,
    non_negative,
    open_sizes,
    operand_sizes,
    require_fixed,
)
from glowbridge.graph.traits import ELEMENTWISE, Trait, operators_with
from glowbridge.graph.values import input_shape

# A rule returns the shape of every output, or None if it only checks and ONNX's shapes are right.
Rule = Callable[[ir.Node], Shape | None]


def infer_shapes(node: ir.Node, inferred: Sequence[onnx.TypeProto]) -> list[Shape]:
    """Returns the shapes of the node's outputs, given the types that ONNX inferred for them."""
    if node.op_type == "Split":
        return movement.split(node)
    has_open_axis = any(isinstance(n, Extent) for x in node.inputs if x for n in shape_of(x))
    if node.domain or (node.op_type not in _RULES and has_open_axis):
        raise cannot_pass(open_sizes(node))
    if (shape := _RULES.get(node.op_type, _as_inferred)(node)) is not None:
        return [shape] * len(node.outputs)
    known = {str(size): size for size in open_sizes(node)}
    tensors = [output.tensor_type for output in inferred]
    names = [d.dim_param for x in tensors for d in x.shape.dim if not d.HasField("dim_value")]
    if not all(x.HasField("shape") for x in tensors) or not all(name in known for name in names):
        raise cannot_pass(open_sizes(node))
    return [[known.get(dim.dim_param, dim.dim_value) for dim in x.shape.dim] for x in tensors]


def _as_inferred(_node: ir.Node) -> None:
    return None


def _fixed(*axes: int) -> Rule:
    """Makes the rule of a layer whose parameters belong to these axes of its first input."""

    def rule(node: ir.Node) -> None:
        first, *others = input_shapes(node)
        sizes = [*(first[axis] for axis in axes), *(size for shape in others for size in shape)]
        require_fixed(sizes)

    return rule


def _quantization(node: ir.Node) -> None:
    """Only the parameters of blocks can have an open axis, which they share with the tensor."""
    x, *parameters = input_shapes(node)
    is_blocked = node.attributes.get_int("block_size", 0) > 0
    for shape in parameters:
        shared = is_blocked and len(shape) == len(x)
        require_fixed([n for axis, n in enumerate(shape) if not (shared and n == x[axis])])


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, lambda node: broadcast(input_shapes(node))),
    **_each("BitShift BitwiseAnd BitwiseOr BitwiseXor", lambda node: broadcast(input_shapes(node))),
    **dict.fromkeys(operators_with(Trait.REDUCTION), _as_inferred),
    **_each(
        """Shape Size Transpose Unsqueeze Softmax LogSoftmax Hardmax LpNormalization ArgMax ArgMin
        CumSum Trilu EyeLike BitwiseNot GlobalAveragePool GlobalMaxPool GlobalLpPool LRN
        RandomNormalLike RandomUniformLike Multinomial""",
        _as_inferred,
    ),
    **_each("BatchNormalization InstanceNormalization", _fixed(1)),
    **_each("QuantizeLinear DequantizeLinear", _quantization),
    **_each("LayerNormalization PRelu", layers.parameters_broadcast),
    # Data movement.
    "Reshape": movement.reshape,
    "Flatten": movement.flatten,
    "Squeeze": movement.squeeze,
    "Concat": movement.concat,
    "Slice": movement.slicing,
    "Pad": movement.pad,
    "Tile": movement.tile,
    "Expand": lambda node: broadcast([input_shape(node), non_negative(operand_sizes(node, 1))]),
    "ConstantOfShape": lambda node: non_negative(operand_sizes(node, 0)),
    "Range": movement.arange,
    "Gather": movement.gather,
    **_each("GatherElements ScatterElements", movement.by_elements),
    "GatherND": movement.gather_nd,
    "ScatterND": movement.scatter_nd,
    "TopK": movement.top_k,
    "ReverseSequence": movement.reverse_sequence,
    "OneHot": movement.one_hot,
    "DepthToSpace": movement.depth_to_space,
    "SpaceToDepth": movement.space_to_depth,
    # Products and windows.
    **dict.fromkeys(operators_with(Trait.MATMUL), layers.matmul),
    "Gemm": layers.gemm,
    "Einsum": layers.einsum,
    **dict.fromkeys(operators_with(Trait.CONVOLUTION | Trait.POOL), layers.windowed),
    "ConvTranspose": layers.conv_transpose,
    "Resize": layers.resize,
    "DFT": layers.dft,
    "STFT": layers.stft,
    **_each("GridSample RoiAlign", layers.sampled),
    **dict.fromkeys(RECURRENT_OPERATORS, layers.recurrent),
}

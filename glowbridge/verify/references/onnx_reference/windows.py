"""Makes the padding of convolutions and pools explicit, by the ONNX specification's formulas.

ONNX Runtime and `onnx.reference` each depart from those for some forms of `auto_pad`. This
deliberately shares no code with the compiler's handling of padding, and so checks it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from glowbridge.core.arrays import Array
from glowbridge.graph.protos import layer_name

POOLS = ("MaxPool", "AveragePool", "LpPool")
_WEIGHTS_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3}
WINDOWED = frozenset({*POOLS, *_WEIGHTS_AT})

Sizes = Mapping[str, tuple[int, ...]]  # Maps a layer's name to the spatial sizes of its result.
Run = Callable[[onnx.NodeProto, Sequence[Any]], Sequence[Any]]


def run_windows(
    node: onnx.NodeProto, operands: Sequence[Any], sizes: Sizes, run: Run
) -> Sequence[Any]:
    """Run a convolution or a pool through `run`, which only has to handle explicit padding."""
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    mode, name = attributes.get("auto_pad", b"NOTSET").decode(), layer_name(node)
    # A layer in a function has the name of its call in front of its own.
    declared = next((s for k, s in sizes.items() if f"/{k}".endswith(f"/{name}")), None)
    is_pool, lengths = node.op_type in POOLS, np.array(operands[0].shape[2:])
    if "output_shape" in attributes or (is_pool and declared):
        return run(node, operands)
    kernel = (
        attributes["kernel_shape"] if is_pool else operands[_WEIGHTS_AT[node.op_type]].shape[2:]
    )
    strides = np.array(attributes.get("strides") or 1)
    extent = (np.array(kernel) - 1) * (attributes.get("dilations") or 1) + 1

    if node.op_type == "ConvTranspose":
        if not mode.startswith("SAME"):
            return run(node, operands)
        return _transposed(node, operands, np.array(declared or lengths * strides), mode, run)
    if mode != "NOTSET":
        needed = np.maximum((-(-lengths // strides) - 1) * strides + extent - lengths, 0)
        pads = np.concatenate(_ends(needed * (mode != "VALID"), mode)).tolist()
        node = _with(node, auto_pad=None, ceil_mode=None, pads=pads)
        attributes |= {"pads": pads, "ceil_mode": 0}
    ends = np.reshape(attributes.get("pads") or [0] * 2 * len(lengths), (2, -1))
    is_plain_pool = is_pool and not attributes.get("ceil_mode") and not any(node.output[1:])
    if is_plain_pool and (ends >= kernel).any():
        return [_pool_padded(node, operands[0], ends, attributes.get("count_include_pad", 0), run)]
    return run(node, operands)


def _ends(total: Array, mode: str) -> tuple[Array, Array]:
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def _transposed(
    node: onnx.NodeProto, operands: Sequence[Any], sizes: Array, mode: str, run: Run
) -> list[Array]:
    """Run a ConvTranspose unpadded, crop or extend the result to `sizes`, then add the bias."""
    x, weights, bias = (*operands, None)[:3]
    plain = _with(node, auto_pad=None, pads=None)
    del plain.input[2:]
    (whole,) = run(plain, [x, weights])
    before, after = _ends(whole.shape[2:] - sizes, mode)
    added = np.maximum([-before, -after], 0).T
    starts = np.maximum(before, 0)
    y = np.pad(whole, [(0, 0), (0, 0), *added])[:, :, *map(slice, starts, starts + sizes)]
    return [y if bias is None else y + bias.reshape(-1, *[1] * len(sizes))]


def _pool_padded(node: onnx.NodeProto, x: Array, ends: Array, counted: int, run: Run) -> Array:
    """Pad first and then pool, for padding as wide as the kernel.

    Dilations can need such padding, and ONNX Runtime rejects it.
    """

    def pool(array: Array, fill: float) -> Array:
        padded = np.pad(array, [(0, 0), (0, 0), *ends.T], constant_values=fill)
        return np.asarray(run(_with(node, pads=None), [padded])[0])

    if node.op_type == "MaxPool":
        return pool(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    if node.op_type == "LpPool" or counted:
        return pool(x, 0)
    fractions = pool(np.ones_like(x), 0)
    return np.asarray(pool(x, 0) / np.where(fractions, fractions, 1))


def _with(node: onnx.NodeProto, **changes: Any) -> onnx.NodeProto:
    """A copy of the node with some attributes changed. A value of None removes one."""
    copy = helper.make_node(node.op_type, node.input, node.output, node.name, **changes)
    copy.attribute.extend(item for item in node.attribute if item.name not in changes)
    return copy

"""Edits the constants that fix an ONNX model to one length of signal.

An export keeps the length in a Reshape's target, a Slice's end and a Resize's sizes. This edits
only those, from the shapes that ONNX infers, and shares no code with `--stream`'s rewrite.
"""

import math
from collections.abc import Container, Mapping
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from glowbridge.graph.onnx_runtime.session import guarded
from glowbridge.graph.protos import copy_model

_Shape = tuple[int, ...]
# The operand that holds each operator's sizes.
_SIZES_OPERAND = {"Reshape": 1, "Slice": 2, "Resize": 3}
_SIZE_OPERATORS = {"Constant", "Identity", "Cast", "Concat", "Reshape", "Squeeze", "Unsqueeze"}
_MOST_SIZES = 16  # A larger tensor of integers is no shape.


def with_sizes_edited(
    given: onnx.ModelProto, before: Mapping[str, _Shape], after: Mapping[str, _Shape], slack: int
) -> onnx.ModelProto:
    """Return the model for inputs of the shapes `after`.

    A Slice keeps its distance from the end. But if it cuts a tensor to the length of an earlier
    one, it goes on doing so, provided that this moves its end by at most `slack` positions.
    """
    given = _with_sizes_folded(given)
    old, model = _shapes(_with_inputs(given, before)), _with_inputs(given, after)
    _fix_padding(model.graph, old)
    graph, new = model.graph, _shapes(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    times: dict[int, int] = {}  # The sizes that time has had so far, each with its new one.
    for node in graph.node:
        data, at = next(iter(node.input), ""), _SIZES_OPERAND.get(node.op_type)
        if data not in old or len(old[data]) != len(new.get(data, ())) or old[data] == new[data]:
            continue
        axis = int(np.flatnonzero(np.subtract(old[data], new[data]))[0])
        times.setdefault(old[data][axis], new[data][axis])
        tensor = constants.get(node.input[at]) if at and at < len(node.input) else None
        if at is None or tensor is None or not tensor.data_type or node.output[0] not in old:
            continue
        sizes, was, now = numpy_helper.to_array(tensor).copy(), old[data], new[data]
        if node.op_type == "Slice":
            listed = constants.get(node.input[3]) if len(node.input) > 3 else None
            axes = np.arange(len(sizes)) if listed is None else numpy_helper.to_array(listed)
            is_in_time = (axes % len(was) == axis) & (sizes > 0) & (sizes <= was[axis])
            for index in np.flatnonzero(is_in_time):
                moved = sizes[index] + now[axis] - was[axis]
                matched = times.get(sizes[index], moved)
                sizes[index] = matched if abs(matched - moved) <= slack else moved
        else:
            sizes = np.array(old[node.output[0]], np.int64)
            place = (
                axis if node.op_type == "Resize" else _time_axis(was, axis, sizes.tolist(), times)
            )
            sizes[place] = sizes[place] * now[axis] // was[axis]
        node.input[at] = f"{node.output[0]}/resized"
        graph.initializer.append(numpy_helper.from_array(sizes, node.input[at]))
        new = _shapes(model)
    return model


def _with_sizes_folded(given: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each size that an exporter builds from constants is one constant."""
    model = copy_model(given)
    opsets = {x.domain: x.version for x in model.opset_import}
    tensors = (x for x in model.graph.initializer if x.data_type == onnx.TensorProto.INT64)
    known = {x.name: numpy_helper.to_array(x) for x in tensors if math.prod(x.dims) <= _MOST_SIZES}
    for node in model.graph.node:
        is_float = any(x.HasField("t") and x.t.data_type != x.t.INT64 for x in node.attribute)
        if node.op_type not in _SIZE_OPERATORS or is_float or not known.keys() >= {*node.input}:
            continue
        evaluator = ReferenceEvaluator(node, opsets=opsets)
        [result] = guarded(partial(evaluator.run, None, {x: known[x] for x in node.input}))
        if result.dtype == np.int64 and result.size <= _MOST_SIZES:
            known[node.output[0]] = result = np.asarray(result)
            value = numpy_helper.from_array(result)
            node.CopyFrom(onnx.helper.make_node("Constant", [], [*node.output], value=value))
    return model


def _fix_padding(graph: onnx.GraphProto, shapes: Mapping[str, _Shape]) -> None:
    """Write out each `auto_pad`, since with a stride it pads another length differently."""
    shapes = {**shapes, **{tensor.name: tuple(tensor.dims) for tensor in graph.initializer}}
    for node in graph.node:
        given = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        mode = given.get("auto_pad", b"")
        if not mode.startswith(b"SAME") or node.op_type == "ConvTranspose":
            continue
        weights = shapes.get(node.input[1], ()) if node.op_type == "Conv" else ()
        kernel = np.array(given.get("kernel_shape", weights[2:]), np.int64)
        if not kernel.size or node.input[0] not in shapes:
            continue
        sizes, strides = np.array(shapes[node.input[0]][2:]), np.array(given.get("strides", 1))
        span = (kernel - 1) * given.get("dilations", 1) + 1
        total = np.maximum((sizes - 1) // strides * strides + span - sizes, 0)
        starts = (total + (mode == b"SAME_LOWER")) // 2
        kept = [x for x in node.attribute if x.name not in ("auto_pad", "pads")]
        pads = onnx.helper.make_attribute("pads", np.concatenate([starts, total - starts]).tolist())
        del node.attribute[:]
        node.attribute.extend([*kept, pads])


def _time_axis(source: _Shape, axis: int, target: list[int], times: Container[int]) -> int:
    """The axis of a Reshape's result that time, which is `axis` of its input, goes to."""
    outer, through = math.prod(source[:axis]), math.prod(source[: axis + 1])
    spans = [(math.prod(target[:at]), math.prod(target[: at + 1])) for at in range(len(target))]
    overlapping = [at for at, (start, end) in enumerate(spans) if start < through and end > outer]
    # Where time is split, a part that is as long as time once was has been folded into a batch.
    known = [at for at in overlapping if target[at] in times]
    return [*known, *overlapping, 0][0]


def _with_inputs(given: onnx.ModelProto, shapes: Mapping[str, _Shape]) -> onnx.ModelProto:
    """A copy whose inputs have these shapes, and in which no other shape is declared."""
    model = copy_model(given)
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        if value.name in shapes:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))
    return model


def _shapes(model: onnx.ModelProto) -> dict[str, _Shape]:
    """The shape of each tensor, where ONNX can infer it."""
    graph = guarded(lambda: onnx.shape_inference.infer_shapes(model, data_prop=True)).graph
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
    return {
        name: tuple(dim.dim_value for dim in tensor.shape.dim)
        for name, tensor in types.items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }

"""Makes an ONNX model that is fixed to one length of signal take another.

An export keeps the length in constants: a Reshape's target, a Slice's end, a Resize's sizes. This
edits only those, from the shapes that ONNX infers, and shares no code with `--stream`'s rewrite.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from glowbridge.core.errors import GlowbridgeError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError, guarded
from glowbridge.graph.protos import copy_model
from glowbridge.graph.streams import Stream
from glowbridge.options import InputShape
from glowbridge.verify.comparison.tolerance import MAX_TOLERANCE, relative_error
from glowbridge.verify.inputs.sampler import Sampler
from glowbridge.verify.localization.localizer import Normalize
from glowbridge.verify.references.loading import open_closest

_Shape = tuple[int, ...]
# The operand that holds each operator's sizes.
_SIZES_OPERAND = {"Reshape": 1, "Slice": 2, "Resize": 3}


def at_length(whole: LoadedModel, stream: Stream, length: int, normalize: Normalize) -> LoadedModel:
    """Return the whole-signal model for signals of `length`, or raise `RunError`."""
    if length == stream.signal:
        return whole
    zeros = {name: np.zeros(shape, dtype) for name, (dtype, shape) in whole.inputs.items()}
    resized = zeros | {
        name: zeros[name].take([0] * (zeros[name].shape[at] * length // stream.signal), at)
        for name, at in stream.inputs.items()
    }
    before, after = (
        {name: x.shape for name, x in whole.to_model_layout(arrays).items()}
        for arrays in (zeros, resized)
    )
    proto = _with_sizes_edited(whole.source.proto, before, after)
    shapes = {name: InputShape(shape) for name, shape in after.items()}
    options = replace(whole.options, shapes=shapes, dims={})
    try:
        network = replace(normalize(proto, options), kept_float=whole.network.kept_float)
    except GlowbridgeError as error:
        raise RunError(str(error).splitlines()[0]) from error
    description = f"{whole.source.description}, resized to {length} positions"
    source = replace(whole.source, proto=proto, examples={}, description=description)
    other = replace(whole, source=source, options=options, network=network)
    _require_same_start(*((whole, other) if length > stream.signal else (other, whole)), stream)
    return other


def _require_same_start(short: LoadedModel, long: LoadedModel, stream: Stream) -> None:
    """Check the edit without the bundle: up to the delay, a signal's end changes nothing."""
    signal = next(Sampler(long).samples(1)).arrays
    start = {name: x[tuple(map(slice, short.inputs[name][1]))] for name, x in signal.items()}
    first, second = (
        open_closest(model).run(model, {**model.resets, **arrays})
        for model, arrays in ((short, start), (long, signal))
    )
    name, axis = next(iter(stream.inputs.items()))
    for output, record in stream.outputs.items():
        assert record.axis is not None
        sizes = [x[output].shape[record.axis] + record.delay - record.tail for x in (first, second)]
        kept = range(first[output].shape[record.axis] - record.tail)
        parts = (x[output].take(kept, record.axis) for x in (first, second))
        is_in_proportion = sizes[0] * signal[name].shape[axis] == sizes[1] * start[name].shape[axis]
        if not is_in_proportion or relative_error(*parts) > MAX_TOLERANCE:
            raise RunError(f"at another length, its output {output!r} is something else")


def _with_sizes_edited(
    given: onnx.ModelProto, before: Mapping[str, _Shape], after: Mapping[str, _Shape]
) -> onnx.ModelProto:
    old, model = _shapes(_with_inputs(given, before)), _with_inputs(given, after)
    graph, new = model.graph, _shapes(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    times: set[int] = set()  # The sizes that time has had so far.
    for node in graph.node:
        data, at = next(iter(node.input), ""), _SIZES_OPERAND.get(node.op_type)
        if data not in old or len(old[data]) != len(new.get(data, ())) or old[data] == new[data]:
            continue
        axis = int(np.flatnonzero(np.subtract(old[data], new[data]))[0])
        times.add(old[data][axis])
        tensor = constants.get(node.input[at]) if at and at < len(node.input) else None
        if at is None or tensor is None or not tensor.data_type or node.output[0] not in old:
            continue
        sizes, was, now = numpy_helper.to_array(tensor).copy(), old[data], new[data]
        if node.op_type == "Slice":
            listed = constants.get(node.input[3]) if len(node.input) > 3 else None
            axes = np.arange(len(sizes)) if listed is None else numpy_helper.to_array(listed)
            sizes[(axes % len(was) == axis) & (sizes > 0) & (sizes <= was[axis])] += (
                now[axis] - was[axis]
            )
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


def _time_axis(source: _Shape, axis: int, target: list[int], times: set[int]) -> int:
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

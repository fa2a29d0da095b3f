"""Extracts the part of an ONNX model between `--input-tensor` and `--output-tensor`.

This runs before normalize, so the layers that are cut away need not be supported.
"""

import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from glowbridge.core.errors import UsageError
from glowbridge.core.strings import listing
from glowbridge.graph.protos import copy_model, reads, upstream
from glowbridge.graph.source import Source
from glowbridge.graph.state_marks import marked_pairs
from glowbridge.graph.transforms.selection import NodeTensors, Selection, select
from glowbridge.options import ModelOptions

_Types = Mapping[str, onnx.TypeProto]


def cut(source: Source, options: ModelOptions) -> Source:
    """Returns the selected part of the model, or `source` itself if that is all of it."""
    if not options.input_tensors and not options.output_tensors:
        return source
    graph = source.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in weights]
    outputs = [value.name for value in graph.output]
    nodes = [NodeTensors(list(reads(node)), node.output) for node in graph.node]
    selection = select(nodes, inputs, outputs, options)
    # The state that the remaining layers read still has to be carried.
    pairs = marked_pairs(graph)
    needed = upstream(graph, selection.outputs, pairs, starts=set(selection.inputs) - set(inputs))
    carried = [out for name, out in pairs.items() if name in needed]
    ends = [
        name for name in selection.outputs if options.output_tensors or name not in pairs.values()
    ]
    if carried or ends != selection.outputs:
        with_states = replace(options, output_tensors=(*ends, *carried))
        selection = select(nodes, inputs, outputs, with_states)
    if set(selection.inputs) <= set(inputs) and selection.outputs == outputs:
        return source
    notice = (
        f"the model is cut to run from {listing(map(repr, selection.inputs))} to "
        f"{listing(map(repr, selection.outputs))}, and that part, as ONNX, is the reference."
    )
    return replace(
        source,
        proto=_extract(source.proto, selection, options),
        examples={name: item for name, item in source.examples.items() if name in selection.inputs},
        run_original=None,
        run_calls=None,
        run_rounded=None,
        inner_tensors=None,
        uncut=source,
        notices=(*source.notices, notice),
        dropped_inputs=source.dropped_inputs | set(inputs).difference(selection.inputs),
    )


def _extract(
    model: onnx.ModelProto, selection: Selection, options: ModelOptions
) -> onnx.ModelProto:
    graph, types = model.graph, _infer_types(model, options)
    nodes = [graph.node[index] for index in selection.nodes]
    needed = {name for node in nodes for name in reads(node)}.union(selection.outputs)
    declared = {value.name: value for value in graph.input}
    inputs = [declared.get(name) or _new_input(name, types, options) for name in selection.inputs]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    part = helper.make_graph(
        nodes,
        graph.name,
        # Older exporters list every weight as an input too.
        [*inputs, *(declared[tensor.name] for tensor in weights if tensor.name in declared)],
        [_new_output(name, types) for name in selection.outputs],
        weights,
        sparse_initializer=[t for t in graph.sparse_initializer if t.values.name in needed],
    )
    for node in part.node:  # A node that writes a new input may be kept for its other outputs.
        node.output[:] = [f"{n} (cut)" if n in selection.inputs else n for n in node.output]
    return helper.make_model(
        part,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _infer_types(model: onnx.ModelProto, options: ModelOptions) -> _Types:
    """Infers each tensor's type and shape.

    The model's annotations give element types even past unknown operators, but their shapes may be
    stale, so those are cleared first.
    """
    trial = copy_model(model)
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in (*trial.graph.value_info, *trial.graph.output):
        if value.type.HasField("tensor_type") and value.name not in weights:
            value.type.tensor_type.ClearField("shape")
    for value in trial.graph.input:
        if shape := options.shapes.get(value.name):
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, shape.written))
    # What makes inference fail may lie in the part that is cut away.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        trial = onnx.shape_inference.infer_shapes(trial, data_prop=True)
    graph = trial.graph
    return {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}


def _new_input(name: str, types: _Types, options: ModelOptions) -> onnx.ValueInfoProto:
    inferred, given = types.get(name, onnx.TypeProto()), options.shapes.get(name)
    element = inferred.tensor_type.elem_type
    if given:
        element = element or helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype or "float32"))
        return helper.make_tensor_value_info(name, element, given.written)
    if not element:
        raise UsageError(
            f"the type and shape of --input-tensor {name!r} can't be inferred. Add "
            f"--shape {shlex.quote(f'{name}=NxN:float32')}, with its own sizes and type"
        )
    return helper.make_value_info(name, inferred)


def _new_output(name: str, types: _Types) -> onnx.ValueInfoProto:
    if element := types.get(name, onnx.TypeProto()).tensor_type.elem_type:
        return helper.make_tensor_value_info(name, element, None)
    return onnx.ValueInfoProto(name=name)

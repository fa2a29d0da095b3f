"""Checks the manifest's tensors, states and quantization parameters against the model.

Running the bundle can't reveal a mistake in these.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from glowbridge.bundle.loader.streams import hidden_tensors, stream_interface
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.core.strings import format_shape
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.quantization import QuantizationParameters, io_quantization
from glowbridge.graph.traits import DATA_MOVEMENT


def manifest_difference(manifest: Manifest, loaded: LoadedModel) -> str | None:
    """Describe the first way in which the manifest differs from the model, if any."""
    is_stream = manifest.stream or loaded.network.stream
    for compare in (*([_stream] if is_stream else [_tensors, _lengths, _states]), _quantization):
        for what, built, modelled in compare(manifest, loaded):
            if built != modelled:
                return f"{what} is {built} in the bundle and {modelled} in the model"
    return None


_Layout = tuple[np.dtype[Any], tuple[int | str, ...]]
_Comparisons = Iterator[tuple[str, str, str]]


def _tensors(manifest: Manifest, loaded: LoadedModel) -> _Comparisons:
    def of_bundle(tensors: Iterable[Tensor]) -> dict[str, _Layout]:
        return {tensor.name: (np.dtype(tensor.dtype), tensor.dims) for tensor in tensors}

    def describe(layout: _Layout | None) -> str:
        return f"{layout[0]} {format_shape(layout[1])}" if layout else "absent"

    for role, built, modelled in (
        ("input", of_bundle(manifest.inputs), loaded.inputs),
        ("output", of_bundle(manifest.outputs), loaded.outputs),
    ):
        for name in {**built, **modelled}:
            yield f"{role} {name!r}", describe(built.get(name)), describe(modelled.get(name))


def _stream(manifest: Manifest, loaded: LoadedModel) -> _Comparisons:
    records = manifest.stream, stream_interface(loaded.network)
    built, modelled = (record.model_dump_json() if record else "absent" for record in records)
    yield "the stream", built, modelled
    hidden = hidden_tensors(loaded.network)
    for role, tensors, layouts in (
        ("input", manifest.inputs, loaded.inputs),
        ("output", manifest.outputs, loaded.outputs),
    ):
        own = {x.name: f"{x.dtype} {format_shape(x.shape)}" for x in tensors}
        largest = {k: f"{t} {format_shape(map(int, shape))}" for k, (t, shape) in layouts.items()}
        for name in sorted({*own, *largest} - hidden):
            yield f"{role} {name!r}", own.get(name, "absent"), largest.get(name, "absent")


def _lengths(manifest: Manifest, loaded: LoadedModel) -> _Comparisons:
    built = {n.name: f"{n.low}..{n.high}" for n in manifest.lengths if n.is_input}
    modelled = {n.name: f"{n.low}..{n.high}" for n in loaded.network.lengths}
    for name in {**built, **modelled}:
        yield f"the length {name!r}", built.get(name, "fixed"), modelled.get(name, "fixed")


def _states(manifest: Manifest, loaded: LoadedModel) -> _Comparisons:
    built = {state.input: f"carried from {state.output!r}" for state in manifest.states}
    modelled = {state.input: f"carried from {state.output!r}" for state in loaded.network.states}
    for name in {**built, **modelled}:
        yield f"input {name!r}", built.get(name, "no state"), modelled.get(name, "no state")


def _quantization(manifest: Manifest, loaded: LoadedModel) -> _Comparisons:
    def describe(given: QuantizationParameters | None) -> str:
        if given is None:
            return "unscaled"
        return f"scaled by {np.float32(given.scale)!s} from the zero point {given.zero_point}"

    found = io_quantization(loaded.network.model.graph)
    for tensor in (*manifest.inputs, *manifest.outputs):
        if tensor.scale is None and manifest.compile_id is None:
            continue  # The oldest bundles record no scales.
        zero = tensor.zero_point or 0
        built = describe(QuantizationParameters(tensor.scale, zero) if tensor.scale else None)
        yield f"tensor {tensor.name!r}", built, describe(found.get(tensor.name))
        # The parameters above were found by the compiler's own code, so check the model file as
        # well.
        for given in (
            _parameters_in_file(loaded.source.proto.graph, tensor.name) if tensor.scale else ()
        ):
            yield f"tensor {tensor.name!r}", built, describe(given)


def _parameters_in_file(graph: onnx.GraphProto, name: str) -> Iterator[QuantizationParameters]:
    """Yield the parameters of the node that quantizes a tensor, or of those that dequantize it."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    producers = {output: node for node in graph.node for output in node.output}
    if producer := producers.get(name):
        while producer and producer.op_type in DATA_MOVEMENT:
            producer = producers.get(producer.input[0])
        conversions = [producer] if producer and producer.op_type == "QuantizeLinear" else []
    else:
        names, conversions = {name}, []
        for node in graph.node:
            if node.op_type in DATA_MOVEMENT and node.input[0] in names:
                names.update(node.output)
            elif node.op_type == "DequantizeLinear" and node.input[0] in names:
                conversions.append(node)
    for node in conversions:
        tensors = [constants.get(operand) for operand in filter(None, node.input[1:])]
        if all(tensor and tensor.data_type for tensor in tensors):
            scale, zero = (*(numpy_helper.to_array(t).flat[0] for t in tensors if t), 0)[:2]
            yield QuantizationParameters(float(scale), int(zero))

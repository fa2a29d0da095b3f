"""Runs the user's model with its layers reading our integers in place of its own."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from glowbridge.core.arrays import Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import guarded
from glowbridge.graph.protos import walk
from glowbridge.graph.values import dtype_of, name_of
from glowbridge.verify.quantized.tensors import QuantizedTensor, injected_name
from glowbridge.verify.references.loading import Reference, ReferenceSession, feeds_of_original
from glowbridge.verify.references.model_edits import with_outputs
from glowbridge.verify.report import Stage

_SMALL = 1024  # bytes of a constant that is compared by content


@dataclass(frozen=True)
class InjectedModel:
    """`run` takes the bundle's inputs and our value of each tensor among `names`.

    It returns the outputs, and what the model itself makes of each of those tensors.
    """

    description: str
    stage: Stage  # to blame where only this model disagrees
    names: Mapping[str, str]  # for each point, one of its spellings that the model has too
    run: Callable[[Arrays, Arrays], Arrays]


def inject_into_original(
    loaded: LoadedModel, original: Reference, quantized: Collection[QuantizedTensor]
) -> InjectedModel | None:
    """In the model's own framework; None if that can't show every point."""
    inner = loaded.source.inner_tensors
    if inner is None or (names := _names_in(inner.names, quantized)) is None:
        return None

    def run(arrays: Arrays, ours: Arrays) -> Arrays:
        feeds = feeds_of_original(loaded, arrays)
        results = guarded(inner.run_holding, feeds, loaded.to_model_layout(ours))
        return loaded.to_bundle_layout(results)

    return InjectedModel(original.description, "export", names, run)


def inject_into_onnx(
    loaded: LoadedModel, opened: ReferenceSession, quantized: Collection[QuantizedTensor]
) -> InjectedModel | None:
    """None if normalizing brought a point to light, as when it takes a branch."""
    if opened.model is None:
        return None
    made = {name for node in opened.model.graph.node for name in node.output}
    if (names := _names_in(made, quantized)) is None:
        return None
    model = with_outputs(opened.model, names.values())
    for tensor in quantized:
        element = helper.np_dtype_to_tensor_dtype(dtype_of(tensor.value))
        placeholder = helper.make_tensor_value_info(
            injected_name(names[tensor.name]), element, None
        )
        model.graph.input.append(placeholder)
    firsts = _common_subexpressions(model.graph)
    placeholders = {firsts[name]: injected_name(name) for name in names.values()}
    for node in walk(model.graph.node):
        node.input[:] = [placeholders.get(firsts.get(name, name), name) for name in node.input]
    cut = opened.with_model(model, loaded)

    def run(arrays: Arrays, ours: Arrays) -> Arrays:
        placeholders = {
            injected_name(name): array for name, array in loaded.to_model_layout(ours).items()
        }
        return cut.run(loaded, {**arrays, **placeholders})

    return InjectedModel(opened.full_description, "normalize", names, run)


def _names_in(
    known: Collection[str], quantized: Collection[QuantizedTensor]
) -> dict[str, str] | None:
    names = {}
    for tensor in quantized:
        views = [name for name in map(name_of, tensor.views()) if name in known]
        if not views:
            return None
        names[tensor.name] = views[0]
    return names


def _common_subexpressions(graph: onnx.GraphProto) -> dict[str, str]:
    """For each result, the first that is computed alike. Normalizing makes one point of those."""
    contents: dict[str, Hashable] = {
        tensor.name: (tensor.data_type, *tensor.dims, onnx.numpy_helper.to_array(tensor).tobytes())
        for tensor in graph.initializer
        if tensor.ByteSize() <= _SMALL
    }
    firsts, seen = dict[str, str](), dict[Hashable, str]()
    for node in graph.node:
        operands = tuple(contents.get(name) or firsts.get(name, name) for name in node.input)
        key = node.op_type, operands, *(a.SerializeToString() for a in node.attribute)
        for index, name in enumerate(node.output):
            if name:
                firsts[name] = seen.setdefault((key, index), name)
    return firsts

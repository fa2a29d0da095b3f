"""Runs the user's model with the bundle's integers injected in place of its quantized tensors.

Each layer of the model then has the same input as in the bundle, so that `layerwise.py` can compare
their results without rounding differences building up.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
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

_SMALL = 1024  # A constant of up to this many bytes is compared by its content.


@dataclass(frozen=True)
class InjectedModel:
    """A model whose layers read injected values of its quantized tensors.

    `run` takes the bundle's inputs and the value to inject for each tensor in `names`. It returns
    the model's outputs, and the value that the model itself computes for each of those tensors.
    """

    description: str
    stage: Stage  # The stage to blame if only this model disagrees.
    # Maps each quantized tensor to the name of a view of it that this model has.
    names: Mapping[str, str]
    run: Callable[[Arrays, Arrays], Arrays]


def inject_into_original(
    loaded: LoadedModel, original: Reference, quantized: Collection[QuantizedTensor]
) -> InjectedModel | None:
    """Inject in the model's own framework, or return None if it can't expose every tensor."""
    inner = loaded.source.inner_tensors
    if inner is None or (names := _names_in(inner.names, quantized)) is None:
        return None

    def run(arrays: Arrays, ours: Arrays) -> Arrays:
        feeds = feeds_of_original(loaded, arrays)
        results = guarded(inner.run_injected, feeds, loaded.to_model_layout(ours))
        return loaded.to_bundle_layout(results)

    return InjectedModel(original.description, "export", names, run)


def inject_into_onnx(
    loaded: LoadedModel, opened: ReferenceSession, quantized: Collection[QuantizedTensor]
) -> InjectedModel | None:
    """Inject into the ONNX model, or return None if it lacks one of the quantized tensors.

    That happens when normalizing moved the tensor out of a subgraph, as when it inlines a branch.
    """
    if opened.model is None:
        return None
    made = {name for node in opened.model.graph.node for name in node.output}
    if (names := _names_in(made, quantized)) is None:
        return None
    model = with_outputs(opened.model, names.values())
    for tensor in quantized:
        element = helper.np_dtype_to_tensor_dtype(dtype_of(tensor.value))
        name = injected_name(names[tensor.name])
        model.graph.input.append(helper.make_tensor_value_info(name, element, None))
    firsts = _common_subexpressions(model.graph)
    placeholders = {firsts[name]: injected_name(name) for name in names.values()}
    for node in walk(model.graph.node):
        node.input[:] = [placeholders.get(firsts.get(name, name), name) for name in node.input]
    cut = opened.with_model(model, loaded)

    def run(arrays: Arrays, ours: Arrays) -> Arrays:
        injected = {injected_name(k): x for k, x in loaded.to_model_layout(ours).items()}
        return cut.run(loaded, {**arrays, **injected})

    return InjectedModel(opened.full_description, "normalize", names, run)


def _names_in(
    known: Collection[str], quantized: Iterable[QuantizedTensor]
) -> dict[str, str] | None:
    """Map each tensor to the first of its views that is `known`, or return None if one has none."""
    names = {}
    for tensor in quantized:
        views = [name for name in map(name_of, tensor.views()) if name in known]
        if not views:
            return None
        names[tensor.name] = views[0]
    return names


def _common_subexpressions(graph: onnx.GraphProto) -> dict[str, str]:
    """Map each result to the first that is computed identically, as normalizing merges them."""
    contents: dict[str, Hashable] = {
        tensor.name: (tensor.data_type, *tensor.dims, onnx.numpy_helper.to_array(tensor).tobytes())
        for tensor in graph.initializer
        if not tensor.external_data and tensor.ByteSize() <= _SMALL
    }
    firsts, seen = dict[str, str](), dict[Hashable, str]()
    for node in graph.node:
        operands = tuple(contents.get(name) or firsts.get(name, name) for name in node.input)
        key = node.op_type, operands, *(a.SerializeToString() for a in node.attribute)
        for index, name in enumerate(node.output):
            if name:
                firsts[name] = seen.setdefault((key, index), name)
    return firsts

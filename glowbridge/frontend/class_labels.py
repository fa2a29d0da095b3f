"""Makes a classical classifier give only tensors of numbers, and finds its classes' names.

Its exporter ends it with `ZipMap`, which pairs each score with its label in a dictionary, and its
labels may be strings. A bundle gives the scores, and the position of a string in its labels.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from glowbridge.core.notices import RoutineNotice
from glowbridge.core.strings import listing
from glowbridge.graph.protos import copy_model, reads
from glowbridge.graph.trees import CLASSIFIER, ML, REGRESSOR

_KEPT = "glowbridge.labels"  # The model that a bundle keeps has the names under this key.
# For each operator, its attribute of strings and the one of integers that replaces it.
_NUMBERED = {
    CLASSIFIER: ("classlabels_strings", "classlabels_int64s"),
    "LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    "SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    "LabelEncoder": ("values_strings", "values_int64s"),
}
_MOVING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Gather"}


def with_numbered_classes(
    model: onnx.ModelProto,
) -> tuple[onnx.ModelProto, tuple[str, ...], tuple[str, ...]]:
    """Returns the changed model, the names of its classes, and a notice for each changed output."""
    if not any(node.domain == ML for node in model.graph.node):
        return model, (), ()
    model = copy_model(model)
    columns, notices = _drop_zip_maps(model)
    _widen_regressors(model.graph)
    if any(not node.domain for node in model.graph.node) and not any(
        entry.domain in ("", "ai.onnx") for entry in model.opset_import
    ):
        model.opset_import.append(helper.make_opsetid("", 13))  # The new nodes need one.
    labels = _number_strings(model.graph, columns[0] if columns else [], notices)
    if not labels and columns and all(other == columns[0] for other in columns):
        labels = columns[0]
    if labels:
        model.metadata_props.add(key=_KEPT, value=json.dumps(labels))
    return model, _kept_labels(model), tuple(notices)


def _kept_labels(model: onnx.ModelProto) -> tuple[str, ...]:
    with suppress(KeyError, TypeError, ValueError):
        return tuple(map(str, json.loads({x.key: x.value for x in model.metadata_props}[_KEPT])))
    return ()


def _decoded(strings: Sequence[bytes]) -> list[str]:
    return [string.decode(errors="replace") for string in strings]


def _drop_zip_maps(model: onnx.ModelProto) -> tuple[list[list[str]], list[str]]:
    """Makes each final ZipMap give its scores. Returns the classes of each, and notices."""
    read = {name for node in model.graph.node for name in reads(node)}
    outputs = {value.name: value for value in model.graph.output if value.name not in read}
    columns, notices = [], []
    for node in model.graph.node:
        is_zip_map = (node.domain, node.op_type, len(node.output)) == (ML, "ZipMap", 1)
        if not is_zip_map or (name := node.output[0]) not in outputs:
            continue
        labels = [label for a in node.attribute for label in (*a.ints, *_decoded(a.strings))]
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        outputs[name].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
        columns.append([*map(str, labels)])
        notices.append(
            f"the final ZipMap is dropped, so output {name!r} is a tensor and not a list of "
            f"dictionaries. Its columns are the classes {listing(map(repr, labels))}."
        )
    return columns, notices


def _widen_regressors(graph: onnx.GraphProto) -> None:
    """For float64 features, skl2onnx declares a float64 result, which the operator can't give."""
    wide = {x.name for x in graph.output if x.type.tensor_type.elem_type == TensorProto.DOUBLE}
    for index, node in reversed([*enumerate(graph.node)]):
        if (node.domain, node.op_type) == (ML, REGRESSOR) and wide.intersection(node.output):
            name, node.output[0] = node.output[0], f"{node.output[0]}/float32"
            cast = helper.make_node("Cast", node.output, [name], to=TensorProto.DOUBLE)
            graph.node.insert(index + 1, cast)


def _attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto | None:
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def _strings_made_by(node: onnx.NodeProto) -> onnx.AttributeProto | None:
    is_known = node.domain == ML and node.op_type in _NUMBERED and node.output
    return _attribute(node, _NUMBERED[node.op_type][0]) if is_known else None


def _number_strings(graph: onnx.GraphProto, first: list[str], notices: list[str]) -> list[str]:
    """Replaces each string with its position in the returned list, which starts with `first`.

    Nothing changes unless strings are only moved on their way to the outputs.
    """
    tables = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.STRING]
    strings, casts = {tensor.name for tensor in tables}, []
    for node in graph.node:
        if not strings.isdisjoint(reads(node)):
            to = _attribute(node, "to") if node.op_type == "Cast" else None
            if to is not None and to.i == TensorProto.STRING:
                casts.append(to)
            elif node.op_type not in {*_MOVING, "ArrayFeatureExtractor"}:
                return []
            strings.update(node.output)
        elif _strings_made_by(node):
            strings.add(node.output[0])
    outputs = [value for value in graph.output if value.name in strings]
    if not outputs:
        return []
    positions = {label: index for index, label in enumerate(first)}

    def numbered(texts: Sequence[bytes]) -> list[int]:
        return [positions.setdefault(label, len(positions)) for label in _decoded(texts)]

    for node in graph.node:
        if made := _strings_made_by(node):
            made.CopyFrom(helper.make_attribute(_NUMBERED[node.op_type][1], numbered(made.strings)))
            if node.op_type == "LabelEncoder":
                given = _attribute(node, "default_string")
                [default] = numbered([given.s if given else b"_Unused"])
                slot = _attribute(node, "default_int64") or node.attribute.add()
                slot.CopyFrom(helper.make_attribute("default_int64", default))
    for tensor in tables:
        array = np.array(numbered(tensor.string_data), np.int64).reshape(tensor.dims)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for to in casts:
        to.i = TensorProto.INT64
    for value in (*graph.input, *graph.value_info, *outputs):
        if value.name in strings:
            value.type.tensor_type.elem_type = TensorProto.INT64
    notices += (
        RoutineNotice(
            f"output {value.name!r} is not a string, but its position in the bundle's labels: "
            f"{listing(map(repr, positions))}."
        )
        for value in outputs
    )
    return list(positions)

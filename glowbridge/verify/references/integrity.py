"""Checks that cutting or repairing a model left its layers and weights unchanged.

The bundle and its reference both start from the edited model, so comparing the two could never find
a fault in the edit.
"""

from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from glowbridge.graph.protos import layer_name, walk

_Graph = onnx.GraphProto


class AlteredModel(Exception):
    """An edit that the bundle shares with its reference changed what the model computes."""


def require_unaltered(given: onnx.ModelProto, edited: onnx.ModelProto, edit: str) -> None:
    """Raise `AlteredModel` if `edited` differs from `given` by more than a cut or a repair.

    Those may remove layers, drop operands that nothing defines, and fix attribute lists of the
    wrong length.
    """
    if change := next(_changes(given.graph, edited.graph), None):
        raise AlteredModel(f"{edit} the model changed {change}, which is a fault in glowbridge")


def _changes(given: _Graph, edited: _Graph) -> Iterator[str]:
    weights = {tensor.name: tensor for tensor in given.initializer}
    for tensor in edited.initializer:
        if tensor.name not in weights or not _same_tensor(tensor, weights[tensor.name]):
            yield f"the weights {tensor.name!r}"
    producers = {name: node for node in given.node for name in node.output if name}
    defined = {*producers, *weights, *(value.name for value in given.input)}
    for node in edited.node:
        originals = [producers[name] for name in node.output if name in producers]
        if not originals or not _same_layer(node, originals[0], defined):
            yield f"layer {layer_name(node)!r}"


def _same_tensor(first: onnx.TensorProto, second: onnx.TensorProto) -> bool:
    if first == second:
        return True
    if uses_external_data(first) or uses_external_data(second):
        # The weight store keeps equal contents in one place.
        fields = ("data_type", "dims", "external_data")
        return all(getattr(first, field) == getattr(second, field) for field in fields)
    one, other = numpy_helper.to_array(first), numpy_helper.to_array(second)
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def _same_layer(node: onnx.NodeProto, original: onnx.NodeProto, defined: set[str]) -> bool:
    def operands(layer: onnx.NodeProto) -> dict[int, str]:
        return {slot: name for slot, name in enumerate(layer.input) if name in defined}

    given = {attribute.name: attribute for attribute in original.attribute}
    return (
        (node.op_type, operands(node)) == (original.op_type, operands(original))
        and given.keys() == {attribute.name for attribute in node.attribute}
        and all(_same_attribute(attribute, given[attribute.name]) for attribute in node.attribute)
    )


def _same_attribute(attribute: onnx.AttributeProto, given: onnx.AttributeProto) -> bool:
    if attribute.HasField("t"):
        return _same_tensor(attribute.t, given.t)
    if attribute.HasField("g"):
        layers = (sorted(node.op_type for node in walk(a.g.node)) for a in (attribute, given))
        return next(layers) == next(layers)
    if len(attribute.ints) != len(given.ints):  # A repair only repeats numbers or drops some.
        return set(attribute.ints) <= (set(given.ints) or {0, 1})
    if not given.type:
        return True
    return repr(helper.get_attribute_value(attribute)) == repr(helper.get_attribute_value(given))

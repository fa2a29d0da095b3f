"""Serializes a network as a plain ONNX model, with its state recorded in metadata."""

import onnx
import onnx_ir as ir

from glowbridge.core.errors import ModelError
from glowbridge.graph.entry_points import mark_entry_points
from glowbridge.graph.length_marks import mark_lengths
from glowbridge.graph.network import Network
from glowbridge.graph.state_marks import mark_states
from glowbridge.graph.values import byte_size


def to_onnx(network: Network) -> onnx.ModelProto:
    """Returns the ONNX model. The same network always gives the same bytes."""
    weights = sum(map(byte_size, network.model.graph.initializers.values()))
    if weights > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError("the normalized model has more than the limit of 2 GiB of weights")
    model = ir.serde.serialize_model(network.model)
    mark_states(model, network.states)
    mark_entry_points(model, network.entry_points)
    mark_lengths(model, network.model.graph)
    return model

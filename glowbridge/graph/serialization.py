"""Serializes a network as a plain ONNX model, with its state recorded in metadata."""

import onnx
import onnx_ir as ir

from glowbridge.core.errors import ModelError
from glowbridge.graph.entry_points import mark_entry_points
from glowbridge.graph.length_marks import mark_lengths
from glowbridge.graph.network import Network
from glowbridge.graph.state_marks import mark_states
from glowbridge.graph.values import byte_size
from glowbridge.graph.weight_store import TOO_MANY_INLINE_WEIGHTS


def to_onnx(network: Network) -> onnx.ModelProto:
    """Returns the ONNX model. The same network always gives the same bytes."""
    weights = network.model.graph.initializers.values()
    inline = (value for value in weights if not isinstance(value.const_value, ir.ExternalTensor))
    if sum(map(byte_size, inline)) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"the normalized model has {TOO_MANY_INLINE_WEIGHTS}")
    model = ir.serde.serialize_model(network.model)
    mark_states(model, network.states)
    mark_entry_points(model, network.entry_points)
    mark_lengths(model, network.model.graph)
    return model

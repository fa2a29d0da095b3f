"""Writes a network as plain ONNX."""

import onnx
import onnx_ir as ir

from glowbridge.errors import ModelError
from glowbridge.network import Network
from glowbridge.normalize.values import byte_size
from glowbridge.state_marks import mark_states


def to_onnx(network: Network) -> onnx.ModelProto:
    """The same network always gives the same bytes."""
    weights = sum(map(byte_size, network.model.graph.initializers.values()))
    if weights > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError("the normalized model has more than the limit of 2 GiB of weights")
    model = ir.serde.serialize_model(network.model)
    mark_states(model, network.states)
    return model

"""Records in an ONNX model which inputs are state, since ONNX has no way to say so.

The front end and exports write these marks, and normalize reads them. They are metadata on the
input, so other tools ignore them and cutting a model keeps them.
"""

import base64
from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError
from glowbridge.graph.network import State, static_shape
from glowbridge.graph.values import dtype_of

_NEXT_VALUE = "glowbridge.next_value"  # the name of the output that is carried to this input
_RESET_VALUE = "glowbridge.reset_value"  # a TensorProto in Base64, or absent for zeros


def mark_states(model: onnx.ModelProto, states: Iterable[State]) -> None:
    """Writes each state's output name, and any nonzero reset value, into its input's metadata."""
    inputs = {value.name: value for value in model.graph.input}
    for state in states:
        if state.input not in inputs:
            continue
        marks = {_NEXT_VALUE: state.output}
        if state.reset.tobytes().strip(b"\0"):
            tensor = onnx.numpy_helper.from_array(state.reset)
            marks[_RESET_VALUE] = base64.b64encode(tensor.SerializeToString()).decode()
        onnx.helper.set_metadata_props(inputs[state.input], marks)


def marked_pairs(graph: onnx.GraphProto) -> dict[str, str]:
    """Maps each marked state input to the output that is carried to it."""
    outputs = {value.name for value in graph.output}
    return {
        value.name: mark.value
        for value in graph.input
        for mark in value.metadata_props
        if mark.key == _NEXT_VALUE and mark.value in outputs
    }


def marked_states(marked: ir.Graph, graph: ir.Graph) -> list[State]:
    """Returns the states that `marked` records, and whose input and output `graph` still has.

    `graph` is the form of `marked` that has static shapes.
    """
    inputs = {value.name: value for value in graph.inputs}
    outputs = {value.name: value for value in graph.outputs}
    states = []
    for value in marked.inputs:
        before, after = inputs.get(value.name), outputs.get(value.metadata_props.get(_NEXT_VALUE))
        if before is None or after is None:
            continue
        reset = zeros = np.zeros(static_shape(before), dtype_of(before))
        if text := value.metadata_props.get(_RESET_VALUE):
            reset = _decode(text, value)
        if (reset.shape, reset.dtype) != (zeros.shape, zeros.dtype) or after.shape != before.shape:
            raise ModelError(
                f"input {value.name!r} is marked as state, but its reset value or its output "
                f"{after.name!r} has another shape or type. Export the model again"
            )
        states.append(State(str(before.name), str(after.name), reset))
    return states


def _decode(text: str, value: ir.Value) -> Array:
    try:
        tensor = onnx.TensorProto.FromString(base64.b64decode(text))
        tensor.ClearField("data_location")  # A mark may not point to a file.
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, DecodeError) as error:
        raise ModelError(
            f"the reset value of the state {value.name!r} is damaged. Export the model again"
        ) from error

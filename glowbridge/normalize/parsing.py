"""Parses the ONNX message into an `onnx_ir` model that repair can edit, without copying weights."""

import logging

import onnx
import onnx_ir as ir

from glowbridge.core.errors import ModelError
from glowbridge.graph.consistency import MAX_TENSOR_BYTES, weight_too_large
from glowbridge.graph.protos import layer_name
from glowbridge.graph.weight_store import store_weights


def parse(proto: onnx.ModelProto) -> ir.Model:
    # What the parser would log, such as an undeclared tensor, is repaired or reported as a blocker.
    log = logging.getLogger(ir.serde.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        raise malformed(error) from error
    finally:
        log.disabled = was_disabled
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for node, written in zip(model.graph, proto.graph.node, strict=True):
        node.name = layer_name(written)
    for name, value in model.graph.initializers.items():
        if (
            isinstance(weight := value.const_value, ir.ExternalTensor)
            and weight.nbytes >= MAX_TENSOR_BYTES
        ):
            raise ModelError(f"the weight {name!r} is too large. {weight_too_large(weight.nbytes)}")
    store_weights(model.graph)
    return model


def malformed(error: BaseException) -> ModelError:
    """Makes the error for a model that can't be parsed or sorted, from the error's root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    detail = str(error).partition("\n")[0][:200].rstrip(".")
    return ModelError(f"the model's graph is malformed: {detail}. Export it again")

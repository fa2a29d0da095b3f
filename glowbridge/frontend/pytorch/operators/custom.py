"""Exports each `torch.library` operator that `--custom-op` names as one ONNX node.

Its tensors become the node's inputs, in order, and its other arguments become attributes.
"""

from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir
import onnxscript.evaluator
import torch

from glowbridge.core.errors import ModelError


def custom_translations(
    program: torch.export.ExportedProgram, operators: Collection[str]
) -> dict[Any, Callable[..., Any]]:
    """Returns the entries for the exporter's `custom_translation_table`."""
    table = {}
    for node in program.graph.nodes:
        schema: Any = getattr(node.target, "_schema", None)
        if schema is not None and schema.name.replace("::", ".") in operators:
            if schema.is_mutable or not all(str(y.type) == "Tensor" for y in schema.returns):
                raise ModelError(
                    f"--custom-op can't supply {schema.name}, which changes an argument or returns "
                    "something other than tensors. Make it return new tensors"
                )
            table[node.target] = _translation(schema)
    return table


def _translation(schema: Any) -> Callable[..., Any]:
    def translate(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip((x.name for x in schema.arguments), arguments, strict=False)) | keywords
        inputs: list[ir.Value | None] = []
        attributes = {}
        for parameter in schema.arguments:
            value = given.get(parameter.name, parameter.default_value)
            items = list(value) if isinstance(value, list | tuple) else [value]
            if "Tensor" in str(parameter.type) or any(isinstance(x, ir.Value) for x in items):
                inputs += items
            elif items and value is not None:
                is_float = "float" in str(parameter.type)  # Python may pass an int for one.
                items = [float(x) if is_float else x for x in items]
                attributes[parameter.name] = items if isinstance(value, list | tuple) else items[0]
        domain, name = schema.name.split("::")
        count = len(schema.returns)
        node = ir.node(name, inputs, attributes, domain=domain, version=1, num_outputs=count)
        recorder: Any = onnxscript.evaluator.default()
        recorder.nodes.append(node)
        return node.outputs[0] if count == 1 else node.outputs

    return translate

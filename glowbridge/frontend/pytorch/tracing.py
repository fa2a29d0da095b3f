"""Exports a stateless module by tracing one call, which is many times quicker than `torch.export`.

The Hugging Face tasks use it. A trace keeps the arithmetic on sizes, but only the branches that its
example took. `TraceGuard` refuses a branch on data, and verification at several lengths finds one
on a length.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir
import torch

from glowbridge.core.arrays import Array, Arrays
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.export import (
    SCOPES,
    SCRIPT_OPSET,
    class_name,
    finish_model,
    name_after_modules,
    quiet,
)
from glowbridge.frontend.pytorch.export_errors import diagnose_export, explain_errors
from glowbridge.frontend.pytorch.fixed_sizes import ShapeReader
from glowbridge.frontend.pytorch.module import token_config
from glowbridge.frontend.pytorch.operators.torchscript import patch_symbolics
from glowbridge.frontend.pytorch.state.module_state import Tensors
from glowbridge.frontend.pytorch.trace_guard import TraceGuard
from glowbridge.graph.source import Source
from glowbridge.graph.weight_store import store_weights

# For each input that has open axes, the name of the dimension at each of them.
OpenAxes = Mapping[str, Mapping[int, str]]
_SMALL = 8  # the most elements in a constant that is merged with its equals


def from_traced(
    module: torch.nn.Module,
    examples: Tensors,
    open_axes: OpenAxes | None = None,
    extremes: Sequence[Tensors] = (),
) -> Source:
    """Exports a module that takes tensors by keyword, and returns a dict of tensors.

    It must leave its inputs and itself unchanged.

    An open axis should be longer than 1 in the examples, since code often has a shortcut for 1.
    `extremes` are optional inputs at which every size is least, and at which every size is most.
    They make the graph smaller and the export quicker.
    """
    name = class_name(module)
    # A new wrapper is in training mode, for which every call would save and compare the weights.
    module.training = any(part.training for part in module.children())
    with (
        explain_errors(
            f"PyTorch can't export {name} to ONNX", partial(diagnose_export, numbers=())
        ),
        eval_mode(module),
        quiet(),
    ):
        readers = [ShapeReader() for _ in extremes]
        for inputs, reader in zip(extremes, readers, strict=True):
            with reader:
                module(**inputs)
        proto = _export(
            _Traced(module, list(examples), ShapeReader(readers)), examples, open_axes or {}
        )

    def run(inputs: Arrays) -> dict[str, Array]:
        tensors = {
            key: torch.from_numpy(np.asarray(inputs[key], order="C"))
            for key in examples
            if key in inputs
        }
        with wrap_errors(f"{name} fails on its inputs"), eval_mode(module), quiet():
            return {key: x.numpy(force=True) for key, x in module(**tensors).items()}

    return Source(proto, name, "pytorch", run_original=run, config=token_config(module))


class _Traced(torch.nn.Module):
    """Wraps the module so that it takes and returns tuples, and records its outputs' names."""

    def __init__(
        self, module: torch.nn.Module, input_names: list[str], shapes: ShapeReader
    ) -> None:
        super().__init__()
        self.training, self._shapes = False, shapes
        self.module, self.input_names, self.output_names = module, input_names, list[str]()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The exporter names a node after these scopes, and would leave out parts of the paths.
        scopes: Any = {part: f"::{path}" for path, part in self.named_modules()}
        torch.jit._trace._trace_module_map = scopes
        with TraceGuard(tensors), self._shapes:
            outputs = self.module(**dict(zip(self.input_names, tensors, strict=True)))
        self.output_names = list(outputs)
        return tuple(outputs.values())


def _export(traced: _Traced, examples: Tensors, open_axes: OpenAxes) -> onnx.ModelProto:
    stream: Any = io.BytesIO()
    with patch_symbolics(SCRIPT_OPSET), _inferring_shapes_without_weights():
        torch.onnx.export(
            traced,
            tuple(examples.values()),
            stream,
            dynamo=False,
            opset_version=SCRIPT_OPSET,
            input_names=traced.input_names,
            dynamic_axes={name: dict(axes) for name, axes in open_axes.items()},
            # The weights stay inputs, so that the exporter neither copies nor compares them.
            export_params=False,
            keep_initializers_as_inputs=True,
            do_constant_folding=False,
        )
    model = ir.serde.deserialize_model(onnx.load_model_from_string(stream.getvalue()))
    graph, interface = model.graph, [*traced.input_names, *traced.output_names]
    _attach_weights(graph, traced.state_dict(), examples, open_axes)
    _share_constants(graph)
    for node in graph:
        node.metadata_props[SCOPES] = repr(str(node.name).split("/")[:-1])
    name_after_modules(graph, interface)
    finish_model(model, class_name(traced.module), interface)
    store_weights(graph)
    return ir.serde.serialize_model(model)


@contextmanager
def _inferring_shapes_without_weights() -> Iterator[None]:
    """Hides float matrices from shape inference, which copies them though they decide no shape."""
    name = "_jit_pass_onnx_graph_shape_type_inference"
    infer = getattr(torch._C, name)

    def without_weights(graph: object, parameters: Tensors, opset: int) -> None:
        kept = {k: x for k, x in parameters.items() if x.ndim < 2 or not x.is_floating_point()}
        infer(graph, kept, opset)

    with patch.object(torch._C, name, without_weights):
        yield


def _share_constants(graph: ir.Graph) -> None:
    """Merges equal small constants, and folds an Unsqueeze of one. They are half of all nodes."""
    shared: dict[tuple[object, ...], ir.Value] = {}
    for node in graph:
        arrays = [x.const_value.numpy() for x in node.inputs if x and x.const_value is not None]
        if node.op_type == "Constant" and "value" in node.attributes:
            array = node.attributes["value"].as_tensor().numpy()
        elif node.op_type == "Unsqueeze" and len(arrays) == 2:
            array = np.expand_dims(arrays[0], tuple(arrays[1].tolist()))
        else:
            continue
        [value] = node.outputs
        if array.size > _SMALL or value.is_graph_output():
            continue
        if (key := (array.dtype, array.shape, array.tobytes())) not in shared:
            shared[key] = ir.val(f"constant.{len(shared)}", const_value=ir.tensor(array))
            graph.register_initializer(shared[key])
        value.replace_all_uses_with(shared[key])
        graph.remove(node, safe=True)


def _attach_weights(
    graph: ir.Graph, weights: Tensors, examples: Tensors, open_axes: OpenAxes
) -> None:
    """Turns the inputs that are weights into initializers, and restores any that nothing reads."""
    kept = {str(value.name): value for value in graph.inputs}
    graph.inputs.clear()
    for name, example in examples.items():
        shape = [open_axes.get(name, {}).get(axis, n) for axis, n in enumerate(example.shape)]
        dtype = ir.DataType.from_numpy(example.numpy(force=True).dtype)
        graph.inputs.append(kept.pop(name) if name in kept else ir.val(name, dtype, shape))
    for name, value in kept.items():
        value.const_value = ir.tensor(weights[name].numpy(force=True), name=name)
        graph.register_initializer(value)

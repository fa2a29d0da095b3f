"""Exports a call of a module to ONNX, quietly and to the same bytes every time."""

import contextlib
import io
import logging
import warnings
from ast import literal_eval
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

from glowbridge.frontend.torch_rnn import TRANSLATIONS
from glowbridge.frontend.torch_tensors import Call, name_outputs

_ROOT = "module"  # the attribute of `_Flat` that holds the user's module


class _Flat(torch.nn.Module):
    """The call as a function from tensors to tensors, so that their order is known."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.training = False
        self.module, self._call = module, call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(name_outputs(self._call.apply(self.module, tensors), {}).values())


def export(module: torch.nn.Module, call: Call, output_names: Sequence[str]) -> onnx.ModelProto:
    with _quiet():
        program = torch.onnx.export(
            _Flat(module, call),
            tuple(tensor.clone() for tensor in call.inputs.values()),
            dynamo=True,
            # Folding is normalize's job, and it needs to see which constants come from a length.
            optimize=False,
            verbose=False,
            custom_translation_table=TRANSLATIONS,
        )
        assert program is not None
        model = program.model
        _name_after_modules(model.graph, [*call.inputs, *output_names])
        model.graph.name = type(module).__name__
        _strip_metadata(model)
        return ir.serde.serialize_model(model)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def _name_after_modules(graph: ir.Graph, interface: Sequence[str]) -> None:
    """Name nodes `encoder.fc/Gemm` and weights `encoder.fc.weight`, as the user knows them."""
    for node in graph:
        scopes = literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        paths = [path.removeprefix(f"{_ROOT}.") for path in scopes if path.startswith(f"{_ROOT}.")]
        node.name = "/".join([*paths[-1:], node.op_type])
    for weight in list(graph.initializers.values()):
        name = (weight.name or "").removeprefix(f"{_ROOT}.")
        if name not in interface and name not in graph.initializers:
            weight.name = name
    # A tensor may be returned twice, or be an input as well, and needs a name for each role.
    for index, output in enumerate(graph.outputs):
        [copy] = ir.node("Identity", [output], graph=graph).outputs
        copy.type, copy.shape = output.type, output.shape
        graph.outputs[index] = copy
    for value, name in zip((*graph.inputs, *graph.outputs), interface, strict=True):
        value.name = name


def _strip_metadata(model: ir.Model) -> None:
    """Stack traces hold paths and addresses."""
    NameFixPass()(model)
    ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    for graph in model.graphs():
        results = (output for node in graph for output in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.metadata_props.clear()

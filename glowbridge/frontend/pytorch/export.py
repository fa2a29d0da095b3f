"""Exports one call of a module to ONNX, with no console output and with reproducible bytes.

TorchScript and quantized modules go through the TorchScript exporter, and all others through
`torch.export`. The ONNX nodes and weights are then named after the user's submodules.
"""

import contextlib
import io
import logging
import warnings
from ast import literal_eval
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

from glowbridge.frontend.pytorch.dynamic_quantization import quantized_recurrent_weights
from glowbridge.frontend.pytorch.flat_call import FlatCall
from glowbridge.frontend.pytorch.open_dimensions import (
    OpenDimensions,
    Point,
    recurrent_layers_of_any_length,
)
from glowbridge.frontend.pytorch.operators.batched_nms import exportable_batched_nms
from glowbridge.frontend.pytorch.operators.complex_numbers import (
    fft_decompositions,
    split_complex,
    uses_complex,
)
from glowbridge.frontend.pytorch.operators.custom import custom_translations
from glowbridge.frontend.pytorch.operators.dynamo import (
    TRANSLATIONS,
    check_indices,
    patch_atan2,
    unify_clamp_bounds,
)
from glowbridge.frontend.pytorch.operators.interpolation import (
    LINEAR,
    upsample_linear,
    upsamples_signal,
)
from glowbridge.frontend.pytorch.operators.istft import istft
from glowbridge.frontend.pytorch.operators.masks import rewrite_masks, uses_masks
from glowbridge.frontend.pytorch.operators.onnx_fixups import fill_clip_bounds, take_strict_lookups
from glowbridge.frontend.pytorch.operators.packed import PACKED_LAYERS, PackedTracingMode
from glowbridge.frontend.pytorch.operators.quantization import QUANTIZATION
from glowbridge.frontend.pytorch.operators.recurrent import RecurrentExport, input_dependent
from glowbridge.frontend.pytorch.operators.recurrent_weights import store_as_integers
from glowbridge.frontend.pytorch.operators.torchscript import patch_symbolics
from glowbridge.frontend.pytorch.quantized import is_quantized
from glowbridge.frontend.pytorch.seeded import unused_draws
from glowbridge.frontend.pytorch.source_lines import layer_lines
from glowbridge.graph.editor import append_identity
from glowbridge.graph.network import NO_NEGATIVE_INDICES
from glowbridge.graph.weight_store import store_weights

_ROOT = "module"  # the attribute of `_Flat` that holds the user's module
SCOPES = "pkg.torch.onnx.name_scopes"  # a node's metadata: the paths of the modules that made it
SCRIPT_OPSET = 20  # the newest that the TorchScript exporter writes


@dataclass(frozen=True)
class Export:
    """The ONNX model, and what the export learned that the model must not hold."""

    proto: onnx.ModelProto
    notices: Sequence[str] = ()
    source_lines: dict[str, str] = field(default_factory=dict)  # `FILE:LINE` by a layer's name
    unused_draws: frozenset[int] = frozenset()  # the random calls that it dropped, by position
    doubtful: Sequence[Point] = ()  # the lengths at which the export may be wrong


class _Flat(torch.nn.Module):
    """Wraps the module so that it takes and returns flat tuples of tensors, in a known order."""

    def __init__(self, module: torch.nn.Module, call: FlatCall, packs: bool) -> None:
        super().__init__()
        self.training = False
        self.module, self._call, self._packs = module, call, packs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self._call.inputs, tensors, strict=True))
        with PackedTracingMode() if self._packs else contextlib.nullcontext() as packed:
            outputs = self._call.with_state(self.module, given, tracing=True)
        if packed:
            packed.refuse_packed(outputs.values())
        return tuple(outputs[name] for name in self._call.output_names)


def export(
    module: torch.nn.Module,
    call: FlatCall,
    dimensions: OpenDimensions,
    *,
    packs: bool = False,
    custom: Collection[str] = (),
) -> Export:
    """Exports the call. `packs` says that the module uses packed sequences.

    `custom` are the operators of `--custom-op`. Call it inside `eval_mode`, as it edits the module.
    """
    call = replace(call, state=call.state.with_plain_attributes(module))
    output_names, notices, doubtful = call.output_names, [], []
    dropped: frozenset[int] = frozenset()
    tensors = tuple(dimensions.resized(call.inputs, dimensions.traced).values())
    any_length = recurrent_layers_of_any_length if dimensions.axes else contextlib.nullcontext
    with quiet(), _skip_causal_detection():
        if isinstance(module, torch.jit.ScriptModule) or is_quantized(module):
            flat = _Flat(module, call, packs=False)
            model = _export_script(flat, tensors, list(call.inputs), dimensions)
        else:
            flat, shapes = _Flat(module, call, packs), dimensions.dynamic_shapes(call.inputs)
            with any_length(), exportable_batched_nms():
                with patch.object(torch, "istft", istft):  # PyTorch can't trace an odd `n_fft`.
                    program = torch.export.export(
                        flat, tensors, dynamic_shapes=shapes, strict=False
                    )
                recurrent, dropped = RecurrentExport(program), unused_draws(program.graph)
                model = _export_program(_with_static_shapes(program), recurrent, custom)
            doubtful = dimensions.doubtful_points(program, list(call.inputs))
            notices = recurrent.notices()
            name_after_modules(model.graph, [*call.inputs, *output_names])
            store_as_integers(model, quantized_recurrent_weights(module))
        lines = finish_model(model, class_name(module), [*call.inputs, *output_names])
        dimensions.name_axes(model.graph)
        store_weights(model.graph)
        return Export(ir.serde.serialize_model(model), notices, lines, dropped, doubtful)


def finish_model(model: ir.Model, name: str, interface: Sequence[str]) -> dict[str, str]:
    """Names and cleans up an exporter's model, and returns the source lines of its layers."""
    _name_interface(model.graph, interface)
    model.graph.name = name
    fill_clip_bounds(model)
    NameFixPass()(model)
    lines = layer_lines(model.graph)
    _strip_metadata(model)
    return lines


def class_name(module: torch.nn.Module) -> str:
    """The name of the module's class or, for a wrapper or TorchScript, of the original class."""
    return str(getattr(module, "original_name", type(module).__name__))


def _skip_causal_detection() -> contextlib.AbstractContextManager[object]:
    """Stops the transformer layers from testing if a mask is causal, which can't be exported.

    They do so only to pick a faster kernel, and otherwise apply the mask as it is.
    """
    return patch(
        "torch.nn.modules.transformer._detect_is_causal_mask",
        lambda mask, is_causal=None, size=None: bool(is_causal),
    )


def _with_static_shapes(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Rewrites what the exporter handles only in part: complex numbers, masks and upsampling."""
    if uses_masks(program) or uses_complex(program) or upsamples_signal(program):
        table: dict[Any, Any] = {torch.ops.aten.istft.default: istft, LINEAR: upsample_linear}
        table |= fft_decompositions(program)
        program = program.run_decompositions(table)  # This also removes in-place operators.
        split_complex(program.graph_module)
        rewrite_masks(program.graph_module, input_dependent(program))
        # The exporter traces again, and the rewritten tensors' strides may not allow a view.
        for node in program.graph.nodes:
            if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
                node.target = torch.ops.aten.reshape.default
        program.graph_module.recompile()
    return program


def _export_program(
    program: torch.export.ExportedProgram, recurrent: RecurrentExport, custom: Collection[str]
) -> ir.Model:
    check_indices(program)
    unify_clamp_bounds(program)
    table = TRANSLATIONS | PACKED_LAYERS | QUANTIZATION | recurrent.translations()
    table |= custom_translations(program, custom)
    with patch_atan2():
        exported = torch.onnx.export(
            program,
            dynamo=True,
            # `normalize` folds constants, and has to see which ones come from a length.
            optimize=False,
            verbose=False,
            custom_translation_table=table,
        )
    assert exported is not None
    return exported.model


def _export_script(
    flat: _Flat, tensors: tuple[torch.Tensor, ...], names: list[str], dimensions: OpenDimensions
) -> ir.Model:
    stream: Any = io.BytesIO()
    traced = torch.jit.trace(flat, tensors, check_trace=False, strict=False)  # type: ignore[no-untyped-call]
    with patch_symbolics(SCRIPT_OPSET):
        torch.onnx.export(
            traced,
            tensors,
            stream,
            dynamo=False,
            opset_version=SCRIPT_OPSET,
            input_names=names,
            dynamic_axes={name: dict(axes) for name, axes in dimensions.axes.items()},
        )
    model = ir.serde.deserialize_model(onnx.load_model_from_string(stream.getvalue()))
    # This exporter drops the inputs that nothing reads.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, tensor in zip(names, tensors, strict=True):
        dtype = ir.DataType.from_numpy(tensor.numpy(force=True).dtype)
        model.graph.inputs.append(kept.get(name) or ir.val(name, dtype, tensor.shape))
    return model


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences PyTorch's logging, warnings and printing."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            # This logger prints from C++, and the exporter enables it whatever `verbose` says.
            patch.object(torch._C, "_jit_onnx_log", lambda *_: None),
        ):
            yield
    finally:
        logging.disable(level)


def name_after_modules(graph: ir.Graph, interface: Sequence[str]) -> None:
    """Names nodes like `encoder.fc/Gemm`, weights `encoder.fc.weight` and outputs `encoder.fc`."""
    owners = {}
    for node in graph:
        scopes = literal_eval(node.metadata_props.get(SCOPES, "[]"))
        paths = [path.removeprefix(f"{_ROOT}.") for path in scopes if path.startswith(f"{_ROOT}.")]
        node.name = "/".join([*paths[-1:], node.op_type])
        owners[node] = paths[-1] if paths else None
    results = defaultdict(list)
    for node, owner in owners.items():
        for value in node.outputs:
            if value.is_graph_output() or any(owners.get(n) != owner for n in value.consumers()):
                results[owner].append(value)
    named = {path: found[0] for path, found in results.items() if path and len(found) == 1}
    for value in (value for node in graph for value in node.outputs if value.name in named):
        # A submodule's path wins over PyTorch's names, such as `relu`.
        value.name = f"{value.name}_"
    for path, value in named.items():
        if path not in interface:
            value.name = path
    for weight in list(graph.initializers.values()):
        name = (weight.name or "").removeprefix(f"{_ROOT}.")
        if name not in interface and name not in graph.initializers:
            weight.name = name


def _name_interface(graph: ir.Graph, interface: Sequence[str]) -> None:
    """Gives the graph's inputs, and then its outputs, the names in `interface`."""
    # A tensor may be returned twice, or be an input as well, and needs a name for each role.
    for index, output in enumerate(graph.outputs):
        graph.outputs[index] = append_identity(graph, output)
    for value, name in zip((*graph.inputs, *graph.outputs), interface, strict=True):
        value.name = name


def _strip_metadata(model: ir.Model) -> None:
    """Removes metadata, whose stack traces hold paths and addresses that differ between runs.

    Only `NO_NEGATIVE_INDICES` is left, on the lookups for which PyTorch refuses a negative index.
    """
    lookups = take_strict_lookups(model)
    ClearMetadataAndDocStringPass()(model)
    for node in lookups:
        node.metadata_props[NO_NEGATIVE_INDICES] = "true"
    model.metadata_props.clear()
    for graph in model.graphs():
        results = (output for node in graph for output in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.metadata_props.clear()

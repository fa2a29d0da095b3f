"""Reads an `nn.Module` in eval mode, and leaves it as the caller had it."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch

from glowbridge.errors import ModelError
from glowbridge.frontend.pytorch.borrowing import borrowed
from glowbridge.frontend.pytorch.export import class_name, export
from glowbridge.frontend.pytorch.quantized import (
    is_quantized,
    refuse_observers,
    without_observers,
)
from glowbridge.frontend.pytorch.state_names import StateNames
from glowbridge.frontend.pytorch.tensors import Call, name_outputs
from glowbridge.frontend.pytorch.token_config import token_config
from glowbridge.frontend.pytorch.tracing import TraceGuard
from glowbridge.frontend.source import Source
from glowbridge.frontend.wording import blame
from glowbridge.network import Array
from glowbridge.options import ModelOptions

_EXPORT_REMEDY = (
    "forward has to take one path for all inputs of this shape: use torch.where in place of an "
    "`if` on a tensor's value, and padded sequences in place of packed ones"
)
_QUANTIZED_REMEDY = (
    "Its exporter lacks many quantized layers, and all of quantize_dynamic's. Compile the "
    "float module with --quantize"
)


def from_module(module: torch.nn.Module, examples: object, options: ModelOptions) -> Source:
    module = _unwrapped(module)
    name = class_name(module)
    _refuse_lazy_layers(module)
    remedy, is_traced = _EXPORT_REMEDY, is_quantized(module)
    if is_traced:
        with blame(f"{name} can't be copied, to turn its observers off"):
            module, remedy = without_observers(module), _QUANTIZED_REMEDY
    else:
        refuse_observers(module)
    with blame(f"can't tell what {name} takes"):
        call = Call(module, examples, options)
    arrays = {key: tensor.numpy(force=True) for key, tensor in call.inputs.items()}

    types_hint = (
        "--shape makes floats unless told, as in NAME=1x16:int64" if examples is None else ""
    )
    with (
        blame(f"{name} fails on its example inputs", types_hint),
        borrowed(module) as (lent, changed),
    ):
        clones = {key: tensor.clone() for key, tensor in call.inputs.items()}
        guard = TraceGuard(clones.values()) if is_traced else nullcontext()
        with guard, StateNames(clones) as states:
            result = call.apply(lent, list(clones.values()))
        output_names = states.rename(name_outputs(result, call.inputs))
    with (
        blame(f"PyTorch can't export {name} to ONNX", remedy),
        borrowed(module) as (lent, _),
    ):
        proto, notices = export(lent, call, output_names)
    notices += [
        f"forward changes {path!r}, which the bundle doesn't keep unless it is a recurrent "
        "layer's lifted state. To carry it, pass it to forward and return it."
        for path in changed
    ]

    def run_original(inputs: Mapping[str, Array]) -> dict[str, Array]:
        with blame(f"{name} fails on its inputs"), borrowed(module) as (lent, _):
            tensors: list[torch.Tensor | None] = []
            for key, example in call.inputs.items():
                if key not in inputs and key not in options.constants:
                    tensors.append(None)  # This shows what the module does without the argument.
                    continue
                content = (
                    inputs[key]
                    if key in inputs
                    else np.reshape(options.constants[key], example.shape)
                )
                tensors.append(torch.from_numpy(np.array(content, order="C")).to(example))
            outputs = name_outputs(call.apply(lent, tensors), call.inputs).values()
            results = (tensor.numpy(force=True).copy() for tensor in outputs)
            return dict(zip(output_names, results, strict=True))

    given = {} if examples is None else arrays
    config = token_config(module)
    return Source(proto, name, "pytorch", given, run_original, tuple(notices), config=config)


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Wrappers for training hide the names of `forward`'s parameters."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")  # by torch.compile
    return module if compiled is None else _unwrapped(compiled)


def _refuse_lazy_layers(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if any(map(torch.nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
            raise ModelError(f"layer {path!r} is lazy and has no weights yet. Run the module once")

"""Reads an `nn.Module` in eval mode, and leaves it as the caller had it."""

from collections.abc import Mapping

import numpy as np
import torch

from glowbridge.errors import ModelError
from glowbridge.frontend.pytorch.borrowing import borrowed
from glowbridge.frontend.pytorch.export import class_name, export
from glowbridge.frontend.pytorch.state_names import StateNames
from glowbridge.frontend.pytorch.tensors import Call, name_outputs
from glowbridge.frontend.source import Source
from glowbridge.frontend.wording import blame
from glowbridge.network import Array
from glowbridge.options import ModelOptions


def from_module(module: torch.nn.Module, examples: object, options: ModelOptions) -> Source:
    name = class_name(module)
    _refuse_lazy_layers(module)
    with blame(f"can't tell what {name} takes"):
        call = Call(module, examples, options)
    arrays = {key: tensor.numpy(force=True) for key, tensor in call.inputs.items()}

    with blame(f"{name} fails on its example inputs"), borrowed(module) as (lent, changed):
        clones = {key: tensor.clone() for key, tensor in call.inputs.items()}
        with StateNames(clones) as states:
            result = call.apply(lent, list(clones.values()))
        output_names = states.rename(name_outputs(result, call.inputs))
    with blame(f"PyTorch can't export {name} to ONNX"), borrowed(module) as (lent, _):
        proto, notices = export(lent, call, output_names)
    notices += [
        f"forward changes {path!r}, which the bundle doesn't keep unless it is a recurrent "
        "layer's lifted state. To carry it, pass it to forward and return it."
        for path in changed
    ]

    def run_original(inputs: Mapping[str, Array]) -> dict[str, Array]:
        with blame(f"{name} fails on its inputs"), borrowed(module) as (lent, _):
            tensors = []
            for key, example in call.inputs.items():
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
    return Source(proto, name, "pytorch", given, run_original, tuple(notices))


def _refuse_lazy_layers(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if any(map(torch.nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
            raise ModelError(f"layer {path!r} is lazy and has no weights yet. Run the module once")

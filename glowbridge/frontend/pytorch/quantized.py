"""Recognizes and prepares modules from `torch.ao.quantization`.

Only the TorchScript exporter can write them.
"""

import copy
from functools import partial

import torch
from torch.ao.quantization import (
    FakeQuantize,
    FakeQuantizeBase,
    FusedMovingAvgObsFakeQuantize,
    ObserverBase,
)

from glowbridge.core.errors import ModelError

_PACKAGES = ("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")


def is_quantized(module: torch.nn.Module) -> bool:
    """Whether the module has been through `prepare_qat` or `convert`."""
    return any(
        isinstance(part, FakeQuantizeBase) or _is_converted(part) for part in module.modules()
    )


def refuse_observers(module: torch.nn.Module) -> None:
    """Raises for a module that went through `prepare` but not yet through `convert`."""
    if any(isinstance(x, ObserverBase) for x in module.modules()):
        raise ModelError(
            "the module still has the observers of torch.ao.quantization's `prepare`. Call "
            "`convert` first, or compile the float module with --quantize"
        )


def without_observers(module: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy with its observers off, since they update the scales even in eval mode."""
    frozen = copy.deepcopy(module)
    for part in frozen.modules():
        if isinstance(part, FakeQuantizeBase):
            part.disable_observer()
        if isinstance(part, FusedMovingAvgObsFakeQuantize):
            # The fused operator has no ONNX export. With its observer off, it equals its base
            # class.
            part.forward = partial(FakeQuantize.forward, part)  # type: ignore[method-assign]
    return frozen


def _is_converted(part: torch.nn.Module) -> bool:
    # A float model may hold a FloatFunctional from the same package, but that has no scale.
    return type(part).__module__.startswith(_PACKAGES) and "scale" in dir(part)

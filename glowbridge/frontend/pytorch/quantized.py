"""Modules from `torch.ao.quantization`, which only the TorchScript exporter can write."""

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
    """Whether it has been through `prepare_qat` or `convert`."""
    return any(
        isinstance(part, FakeQuantizeBase) or _is_converted(part) for part in module.modules()
    )


def refuse_observers(module: torch.nn.Module) -> None:
    if any(isinstance(x, ObserverBase) for x in module.modules()):
        raise ModelError(
            "the module still has the observers of torch.ao.quantization's `prepare`. Call "
            "`convert` first, or compile the float module with --quantize"
        )


def without_observers(module: torch.nn.Module) -> torch.nn.Module:
    """A copy whose scales stay as they are. Observers would move them even in eval mode."""
    frozen = copy.deepcopy(module)
    for part in frozen.modules():
        if isinstance(part, FakeQuantizeBase):
            part.disable_observer()
        if isinstance(part, FusedMovingAvgObsFakeQuantize):
            # It has no ONNX form. With nothing to observe, its base class does the same.
            part.forward = partial(FakeQuantize.forward, part)  # type: ignore[method-assign]
    return frozen


def _is_converted(part: torch.nn.Module) -> bool:
    # Float models hold a FloatFunctional too, from the same package, to be ready for quantizing.
    return type(part).__module__.startswith(_PACKAGES) and "scale" in dir(part)

"""Recognizes and prepares modules from `torch.ao.quantization`.

Only the TorchScript exporter can write them.
"""

import copy
import re
from functools import partial

import torch
from torch.ao.quantization import (
    FakeQuantize,
    FakeQuantizeBase,
    FixedQParamsFakeQuantize,
    FusedMovingAvgObsFakeQuantize,
    ObserverBase,
)

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.dynamic_quantization import is_dynamic

_PACKAGES = ("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")
_DYNAMIC_OPERATOR = re.compile(r"= (quantized::\w+_dynamic\w*|aten::quantized_(lstm|gru))\(")


def is_quantized(module: torch.nn.Module) -> bool:
    """Whether the module has been through `prepare_qat` or `convert`."""
    return any(
        isinstance(part, FakeQuantizeBase) or _is_converted(part) for part in module.modules()
    )


def convert_calibrated(module: torch.nn.Module) -> tuple[torch.nn.Module, list[str]]:
    """Returns a converted copy of a module that went through `prepare`, and notices about that.

    Any other module is returned as it is.
    """
    if not (observers := _post_training_observers(module)):
        return module, []
    idle = [
        repr(path)
        for path, observer in observers.items()
        if hasattr(observer, "min_val") and not observer.get_buffer("min_val").isfinite().any()
    ]
    if len(idle) == len(observers):
        raise ModelError(
            "the module went through torch.ao.quantization's `prepare`, but was never calibrated: "
            "its observers have seen no data. Run it on sample inputs first, or compile the float "
            "module with --quantize"
        )
    notices = ["the module has calibrated observers, so it is compiled as `convert` quantizes it."]
    if idle:
        notices.append(f"the observers of {listing(idle)} saw no data, so their scale is 1.")
    with wrap_errors("torch.ao.quantization's `convert` fails on the module"):
        converted = copy.deepcopy(module).eval()
        torch.ao.quantization.convert(converted, inplace=True)  # type: ignore[no-untyped-call]
    return converted, notices


def _post_training_observers(module: torch.nn.Module) -> dict[str, ObserverBase]:
    """The observers that eager mode's `prepare` added, by the paths of their layers."""
    # `prepare` also puts a fake quantizer with a fixed range on layers such as Sigmoid.
    fakes = (part for part in module.modules() if isinstance(part, FakeQuantizeBase))
    if not all(isinstance(part, FixedQParamsFakeQuantize) for part in fakes):
        return {}
    return {
        path: observer
        for path, part in module.named_modules()
        if isinstance(observer := getattr(part, "activation_post_process", None), ObserverBase)
        if not isinstance(part, FakeQuantizeBase)
    }


def refuse_observers(module: torch.nn.Module) -> None:
    """Raises for observers that `convert_calibrated` can't convert, as those of FX graph mode."""
    if any(isinstance(x, ObserverBase) for x in module.modules()):
        raise ModelError(
            "the module still has observers from torch.ao.quantization. Convert it first, as with "
            "`convert_fx`, or compile the float module with --quantize"
        )


def refuse_pt2e_observers(module: torch.nn.Module) -> None:
    """Raises for a module that torchao has prepared but not yet converted."""
    # torchao has its own classes of observers, and needn't be installed.
    observers = (type(x) for x in module.modules() if hasattr(x, "calculate_qparams"))
    if any(kind.__module__.startswith("torchao.") for kind in observers):
        raise ModelError(
            "the module still has the observers of `prepare_pt2e` or `prepare_qat_pt2e`. Call "
            "`convert_pt2e` first"
        )


def refuse_dynamic_torchscript(module: torch.nn.Module) -> None:
    """Raises for TorchScript that holds layers of `quantize_dynamic`, which can't be replaced."""
    if not isinstance(module, torch.jit.ScriptModule):
        return
    if found := _DYNAMIC_OPERATOR.search(str(getattr(module, "inlined_graph", ""))):
        raise ModelError(
            f"the TorchScript calls {found[1]}, from quantize_dynamic, which PyTorch can't export. "
            "Compile the Python module, or its state_dict with --module"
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
    is_static = type(part).__module__.startswith(_PACKAGES) and not is_dynamic(part)
    return is_static and "scale" in dir(part)

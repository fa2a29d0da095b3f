"""Quantizes the float module that `--module` builds, to fit a quantized module's checkpoint.

The keys show which layers went through `quantize_dynamic`, `prepare`, `prepare_qat` or `convert`,
and which batch norms were fused away. A fused ReLU also stays as a layer of its own, which gives
the same result, because zero is always one of the levels.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.ao.nn import intrinsic

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.checkpoint.key_prefixes import KeyRemapper, is_complete
from glowbridge.frontend.pytorch.checkpoint.state_dicts import StateDict
from glowbridge.frontend.pytorch.checkpoint.strict_load import load_strictly
from glowbridge.frontend.pytorch.checkpoint.versions import Build
from glowbridge.frontend.pytorch.quantized import is_quantized

_Entries = Mapping[str, Any]

_ao: Any = torch.ao.quantization
# The endings of keys that only a prepared module has, and only a converted one.
_PREPARED = ".fake_quant_enabled"
_CONVERTED = (".zero_point", "._all_weight_values.0.param", "._packed_weight_ih", "._packed_weight")
_OBSERVED = "activation_post_process.min_val"  # A fake quantizer holds an observer too.
_WITH_RELU: dict[type, Any] = {
    nn.Conv1d: intrinsic.ConvReLU1d,
    nn.Conv2d: intrinsic.ConvReLU2d,
    nn.Conv3d: intrinsic.ConvReLU3d,
    nn.Linear: intrinsic.LinearReLU,
    nn.BatchNorm2d: intrinsic.BNReLU2d,
    nn.BatchNorm3d: intrinsic.BNReLU3d,
}
_WITH_BATCH_NORM: dict[type, Any] = {
    nn.Conv1d: (intrinsic.ConvBn1d, nn.BatchNorm1d),
    nn.Conv2d: (intrinsic.ConvBn2d, nn.BatchNorm2d),
    nn.Conv3d: (intrinsic.ConvBn3d, nn.BatchNorm3d),
    nn.Linear: (intrinsic.LinearBn1d, nn.BatchNorm1d),
}
_REMEDY = "Name a function with --module that builds the network and quantizes it in the same way"


def quantized_like(
    build: Build, state_dicts: Sequence[StateDict], path: Path
) -> tuple[Build, nn.Module, list[str]]:
    """Returns a `build` that fits the checkpoint, one module from it, and any notices."""
    module = build()
    found = [weights for weights in state_dicts if _has_quantized_layers(weights.entries)]
    if not found or _has_quantized_layers(own := module.state_dict()) or is_quantized(module):
        return build, module, []
    if any(own.keys() == weights.required.keys() for weights in state_dicts):
        return build, module, []  # The checkpoint holds the float weights too.
    name = type(module).__name__
    if not hasattr(module, "quant") and any(map(_is_of_quant_wrapper, found)):
        module = (build := partial(_in_quant_wrapper, build))()
    layers, remapper = dict(module.named_modules()), KeyRemapper(module)
    weights = max(
        (part for each in found for part in remapper.candidates(each) if is_complete(part)),
        key=lambda part: sum(key.rpartition(".")[0] in layers for key in part.entries),
    )
    failure = f"{path} holds the weights of a quantized module, and {name} is a float one"
    errors: list[ModelError] = []
    with wrap_errors(f"{failure} that can't be quantized to fit", _REMEDY):
        notices = _fusion_notices(module, weights.entries)
        if _has_plain_observers(weights.entries):
            # Only x86's and qnnpack's usual observers keep a histogram, and the two look alike.
            is_usual = any(key.endswith(".histogram") for key in weights.entries)
            qconfig = _ao.get_default_qconfig("x86") if is_usual else _ao.default_qconfig
            candidates = [partial(_observed, build, weights.entries, qconfig)]
            notices.append(
                "the checkpoint has observers but doesn't record their qconfig, so "
                f"{'the default one for x86' if is_usual else 'default_qconfig'} is used. For "
                "another, save the module after `convert`."
            )
        elif any(key.endswith(_PREPARED) for key in weights.entries):
            candidates = [partial(_prepared, build, weights.entries, x) for x in _qat_configs()]
        else:
            candidates = [partial(_converted, build, weights.entries)]
        for candidate in candidates:
            loaded = candidate()
            # A layer whose version the file doesn't give is tried as the current one.
            metadata = {**vars(loaded.state_dict())["_metadata"], **(weights.metadata or {})}
            try:
                load_strictly(loaded, replace(weights, metadata=metadata), path)
            except ModelError as error:
                errors.append(error)
                continue
            if all(map(_has_its_own_scales, loaded.modules())):
                return candidate, candidate(), notices
    problem = "The scales don't come from one of PyTorch's default training configurations"
    if len(errors) == len(candidates):
        problem = f"Even with its layers quantized, {errors[0]}"
    raise ModelError(f"{failure}. {problem}. {_REMEDY}")


def _has_quantized_layers(entries: _Entries) -> bool:
    return any(key.endswith((_PREPARED, _OBSERVED, *_CONVERTED)) for key in entries)


def _has_plain_observers(entries: _Entries) -> bool:
    """Whether the module went through `prepare`, whose observers aren't in fake quantizers."""
    owners = (key.removesuffix(f".{_OBSERVED}") for key in entries if key.endswith(_OBSERVED))
    is_trained = any(".weight_fake_quant." in key for key in entries)
    return not is_trained and any(owner + _PREPARED not in entries for owner in owners)


def _is_of_quant_wrapper(weights: StateDict) -> bool:
    return {key.partition(".")[0] for key in weights.required} == {"quant", "module"}


def _in_quant_wrapper(build: Build) -> Any:
    return _ao.QuantWrapper(build())


def _under(entries: _Entries, path: str) -> dict[str, Any]:
    start = f"{path}."
    return {k.removeprefix(start): item for k, item in entries.items() if k.startswith(start)}


def _fused_batch_norms(module: nn.Module, entries: _Entries) -> dict[str, Any]:
    return {
        path: part
        for path, part in module.named_modules()
        if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
        if part.track_running_stats and not _under(entries, path)
    }


def _fusion_notices(module: nn.Module, entries: _Entries) -> list[str]:
    if not (names := listing(map(repr, _fused_batch_norms(module, entries)))):
        return []
    return [
        f"the checkpoint is quantized and has no weights for {names}, so each of these batch norms "
        "is taken to be fused into the layer before it."
    ]


def _remove_fused_batch_norms(module: nn.Module, entries: _Entries) -> list[Any]:
    """Replaces the batch norms that have no keys with Identity, as `fuse_modules` does."""
    for path in (fused := _fused_batch_norms(module, entries)):
        module.set_submodule(path, nn.Identity())
    return list(fused.values())


def _converted(build: Build, entries: _Entries) -> nn.Module:
    module, dynamic = build().eval(), {}
    for path, part in module.named_modules():
        own = _under(entries, path)
        vars(part)["qconfig"] = None
        if qconfig := _dynamic_config(own):
            dynamic[path] = qconfig
        elif "zero_point" in own:
            vars(part)["qconfig"] = _ao.default_qconfig
    if any(vars(part)["qconfig"] for part in module.modules()):
        _configure_dequant_stubs(module, _ao.default_qconfig)
        _remove_fused_batch_norms(module, entries)
    _ao.convert(_ao.prepare(module, inplace=True), inplace=True)
    _ao.quantize_dynamic(module, dynamic, inplace=True)
    return module


def _configure_dequant_stubs(module: nn.Module, qconfig: Any) -> None:
    """Makes `convert` replace each DeQuantStub, which has no keys that would show this."""
    for part in module.modules():
        if isinstance(part, _ao.DeQuantStub):
            vars(part)["qconfig"] = qconfig


def _observed(build: Build, entries: _Entries, qconfig: Any) -> nn.Module:
    module = build().eval()
    _remove_fused_batch_norms(module, entries)
    for path, part in list(module.named_modules()):
        own = _under(entries, path)
        if "0.weight" in own and type(part) in _WITH_RELU:
            vars(part)["qconfig"] = qconfig
            module.set_submodule(path, part := _WITH_RELU[type(part)](part, nn.ReLU()))
        # In training mode, `prepare` gives a layer such as Sigmoid a fake quantizer instead.
        part.training = f"activation_post_process{_PREPARED}" in own
        is_observed = any(key.startswith("activation_post_process.") for key in own)
        vars(part)["qconfig"] = qconfig if is_observed else None
    _configure_dequant_stubs(module, qconfig)
    _ao.prepare(module, inplace=True)
    return module


def _dynamic_config(own: _Entries) -> Any:
    """The `qconfig` for a layer with these entries, if `quantize_dynamic` made it."""
    if "_packed_params._packed_weight" in own:
        is_4_bit = own["_packed_params.dtype"] == torch.quint4x2
        return getattr(_ao, f"float_qparams_weight_only_qconfig{'_4bit' * is_4_bit}")
    if "_all_weight_values.0.param" in own:
        is_half = own["_all_weight_values.0.param"].__getstate__()[0][0] == "quantized_fp16"
    elif "_packed_weight_ih" in own:
        is_half = not own["_packed_weight_ih"].__getstate__()[0][0].is_quantized
    # A dynamic linear layer has the same keys as a static one, but never sets its output's scale.
    elif "_packed_params.dtype" in own and (own["scale"], own["zero_point"]) == (1, 0):
        is_half = own["_packed_params.dtype"] == torch.float16
    else:
        return None
    return _ao.float16_dynamic_qconfig if is_half else _ao.default_dynamic_qconfig


def _qat_configs() -> list[Any]:
    engines = ("x86", "qnnpack", "onednn")
    usual = [_ao.get_default_qat_qconfig(x, version) for x in engines for version in (1, 0)]
    return [*usual, _ao.default_qat_qconfig, _ao.default_qat_qconfig_v2]


def _prepared(build: Build, entries: _Entries, qconfig: Any) -> nn.Module:
    module = build().train()
    norms = _remove_fused_batch_norms(module, entries)
    if len({norm.eps for norm in norms}) > 1:
        raise ValueError("its batch norms differ in eps, and the file doesn't say which is where")
    if len(norms) > sum(key.endswith(".bn.weight") for key in entries.keys() - module.state_dict()):
        raise ValueError("it has more batch norms than the file")
    for path, part in list(module.named_modules()):
        own = _under(entries, path)
        if norms and "bn.running_mean" in own and type(part) in _WITH_BATCH_NORM:
            fused, norm = _WITH_BATCH_NORM[type(part)]
            part = fused(part, norm(len(own["bn.running_mean"]), norms[0].eps))
            module.set_submodule(path, part)
        is_observed = f"activation_post_process{_PREPARED}" in own
        vars(part)["qconfig"] = qconfig if is_observed else None
    _ao.prepare_qat(module, inplace=True)
    return module


def _has_its_own_scales(part: Any) -> bool:
    """Whether a fake quantizer derives the loaded scales from the loaded ranges.

    A checkpoint doesn't record the number of levels, and this shows whether it is the right one.
    """
    if not isinstance(part, _ao.FakeQuantize):
        return True
    smallest = getattr(part.activation_post_process, "min_val", torch.empty(0))
    if not smallest.isfinite().any():  # It has never seen a value, or has a fixed range.
        return True
    if isinstance(part, _ao.FusedMovingAvgObsFakeQuantize):
        # This one has a formula of its own, which it applies in every call.
        probe = copy.deepcopy(part).apply(_ao.disable_observer).apply(_ao.enable_fake_quant)
        probe(torch.zeros(smallest.numel(), 1))
        scale, zero_point = probe.scale, probe.zero_point
    else:
        scale, zero_point = part.calculate_qparams()
    has_same_zero = bool((zero_point == part.zero_point).all())
    return has_same_zero and torch.allclose(scale, part.scale, rtol=1e-5, atol=0)

"""Reads what `save_pretrained` writes. It runs no code from the folder, and downloads nothing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PreTrainedConfig,
)

from glowbridge.core.errors import ModelError
from glowbridge.core.wording import listing
from glowbridge.frontend.decoder.misfits import check_loading
from glowbridge.frontend.decoder.model import from_causal_model
from glowbridge.frontend.failures import blame
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.graph.source import Source
from glowbridge.options import ModelOptions, TextOptions


def from_model_folder(folder: Path, options: ModelOptions) -> Source:
    with blame(f"can't read the model in {folder}"), quiet():
        model, notices = _load(folder)
    source = from_causal_model(model, options)
    tokenizer = folder / "tokenizer.json"
    text = TextOptions(tokenizer) if tokenizer.is_file() else None
    return replace(source, text=text, notices=(*notices, *source.notices))


def _load(folder: Path) -> tuple[Any, list[str]]:
    settings, _ = PreTrainedConfig.get_config_dict(folder, local_files_only=True)
    model, report = _model_class(folder, settings).from_pretrained(
        folder,
        local_files_only=True,
        trust_remote_code=False,
        use_safetensors=True,
        dtype=torch.float32,
        # A configuration may name kernels on a hub for these.
        attn_implementation="eager",
        experts_implementation="eager",
        ignore_mismatched_sizes=True,  # so that they are reported with the other misfits
        output_loading_info=True,
    )
    return model, check_loading(model, report, folder)


def _model_class(folder: Path, settings: dict[str, Any]) -> Any:
    kind = str(settings.get("model_type"))
    if kind not in CONFIG_MAPPING:
        raise ModelError(
            f"{folder} holds a model of the type {kind!r}, which transformers doesn't know, and no "
            "code from a folder is run. Load it in Python, and pass it to glowbridge.compile"
        )
    if "quantization_config" in settings:
        raise ModelError(f"the weights in {folder} are quantized. Use the model's float weights")
    found: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(CONFIG_MAPPING[kind], None)
    saved_as = settings.get("architectures") or []
    if found is None or (saved_as and found.__name__ not in saved_as):
        raise ModelError(
            f"{folder} holds a {listing(saved_as or [kind])}, which is no causal language model. "
            "Load it in Python, and pass it to glowbridge.compile with example inputs"
        )
    return found

"""Loads a causal language model from a folder that `save_pretrained` wrote.

It runs no code from the folder and downloads nothing. `model.py` then exports the model.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import format_shape, listing
from glowbridge.frontend.decoder.model import from_causal_model
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.graph.source import Source
from glowbridge.graph.weight_store import large_store, with_weights_stored
from glowbridge.options import ModelOptions, TextOptions

# Older versions of transformers saved these buffers. Current ones compute them from the config.
_DERIVED = re.compile(
    r"(.*\.)?(masked_bias|causal_mask|inv_freq|cos_cached|sin_cached|position_ids|_float_tensor)"
)
# Training may add these heads beside the language model's own, on the same hidden states.
_OTHER_HEAD = re.compile(r"v_head|value_head|multiple_choice_head|score|classifier|mtp")


def from_model_folder(folder: Path, options: ModelOptions) -> Source:
    """Reads the folder's model, and attaches its `tokenizer.json` if it has one."""
    with wrap_errors(f"can't read the model in {folder}"), quiet():
        model, notices = _load(folder)
    source = from_causal_model(model, options)
    source = replace(source, proto=with_weights_stored(source.proto))
    _move_to_store(model)
    tokenizer = folder / "tokenizer.json"
    text = TextOptions(tokenizer) if tokenizer.is_file() else None
    return replace(source, text=text, notices=(*notices, *source.notices))


def _move_to_store(model: torch.nn.Module) -> None:
    """Lets the module read its weights from the store, which has them already for the export."""
    if store := large_store():
        parameters = [x for x in model.parameters() if x.numel()]
        copies = store.mapped_copies([x.numpy(force=True) for x in parameters])
        for parameter, copy in zip(parameters, copies, strict=True):
            parameter.data = torch.from_numpy(copy)


def _load(folder: Path) -> tuple[Any, list[str]]:
    """Returns the float32 model, and notices about weights that it doesn't use."""
    settings, _ = PreTrainedConfig.get_config_dict(folder, local_files_only=True)
    model, report = _model_class(folder, settings).from_pretrained(
        folder,
        local_files_only=True,
        trust_remote_code=False,
        use_safetensors=True,
        dtype=torch.float32,
        # Otherwise the configuration could name kernels to download from a hub.
        attn_implementation="eager",
        experts_implementation="eager",
        ignore_mismatched_sizes=True,  # `_check_loading` reports them with the other mismatches.
        output_loading_info=True,
    )
    return model, _check_loading(model, report, folder)


def _model_class(folder: Path, settings: dict[str, Any]) -> Any:
    """The transformers class for a `config.json`, which must describe a float causal model."""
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


def _check_loading(model: torch.nn.Module, report: Mapping[str, Any], folder: Path) -> list[str]:
    """Raises if the weights don't match the configuration, and returns any notices.

    transformers only logs a mismatch: it draws missing weights at random and drops extra ones.
    `report` is the loading information from `from_pretrained`.
    """
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    # A base model saves them without its prefix.
    buffers |= {name.partition(".")[2] for name in buffers}
    unused = sorted(
        key for key in report["unexpected_keys"] if not (key in buffers or _DERIVED.fullmatch(key))
    )
    heads = [key for key in unused if _OTHER_HEAD.fullmatch(key.partition(".")[0])]
    problems = {
        "missing from the weights": [*map(repr, sorted(report["missing_keys"]))],
        "not in the model that it describes": [repr(key) for key in unused if key not in heads],
        "of another shape": [
            f"{key!r} ({format_shape(saved)} in the weights, {format_shape(expected)} in the model)"
            for key, saved, expected in sorted(report["mismatched_keys"])
        ],
    }
    if lines := [f"  {problem}: {listing(keys)}" for problem, keys in problems.items() if keys]:
        heading = f"the weights in {folder} don't match its config.json:"
        remedy = "Use the config.json that was saved with them, or download the model again"
        raise ModelError("\n".join([heading, *lines, remedy]))
    names = listing(map(repr, heads), 4)
    return [f"the bundle gives the logits, and leaves out another head: {names}."] if heads else []

"""Reads a folder that `save_pretrained` wrote, and loads its model.

It runs no code from the folder and downloads nothing.
"""

import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import format_shape, listing
from glowbridge.graph.weight_store import large_store

# Older versions of transformers saved these buffers. Current ones compute them from the config.
_DERIVED = re.compile(
    r"(.*\.)?(masked_bias|causal_mask|inv_freq|cos_cached|sin_cached|position_ids|_float_tensor)"
)
# Training may add these heads beside the language model's own, on the same hidden states.
_OTHER_HEAD = re.compile(r"v_head|value_head|multiple_choice_head|score|classifier|mtp")


@dataclass(frozen=True)
class Folder:
    """A model's folder, and the settings in its `config.json`."""

    path: Path
    settings: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        settings, _ = PreTrainedConfig.get_config_dict(path, local_files_only=True)
        return cls(path, settings)

    @property
    def architectures(self) -> list[str]:
        """The names of the classes that the model was saved as."""
        return list(self.settings.get("architectures") or [])

    def config_class(self) -> Any:
        """The class in transformers for this configuration, which must describe a float model."""
        kind = str(self.settings.get("model_type"))
        if kind not in CONFIG_MAPPING:
            raise ModelError(
                f"{self.path} holds a model of the type {kind!r}, which transformers doesn't know, "
                "and no code from a folder is run. Load it in Python, and pass it to "
                "glowbridge.compile"
            )
        if "quantization_config" in self.settings:
            raise ModelError(
                f"the weights in {self.path} are quantized. Use the model's float weights"
            )
        return CONFIG_MAPPING[kind]

    def load_model(self, model_class: Any) -> tuple[Any, list[str]]:
        """Returns the float32 model, and notices about weights that it doesn't use."""
        try:
            model, report = self._from_pretrained(model_class)
        except pickle.UnpicklingError as error:
            raise ModelError(
                f"the weights in {self.path} are a pickle that holds more than tensors, or is "
                "damaged, and no code from a folder is run. Ask for them as model.safetensors"
            ) from error
        return model, _check_loading(model, report, self.path)

    def _from_pretrained(self, model_class: Any) -> Any:
        return model_class.from_pretrained(
            self.path,
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,  # This keeps a pytorch_model.bin from running code.
            dtype=torch.float32,
            # Otherwise the configuration could name kernels to download from a hub.
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # `_check_loading` reports them with the others.
            output_loading_info=True,
        )


def move_to_store(model: torch.nn.Module) -> None:
    """Lets the module read its weights from the store, which has them already for the export."""
    if store := large_store():
        parameters = [x for x in model.parameters() if x.numel()]
        copies = store.mapped_copies([x.numpy(force=True) for x in parameters])
        for parameter, copy in zip(parameters, copies, strict=True):
            parameter.data = torch.from_numpy(copy)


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

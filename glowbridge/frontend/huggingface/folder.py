"""Reads a folder that `save_pretrained` wrote, and loads its model.

It runs no code from the folder and downloads nothing.
"""

import json
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

from glowbridge.core.errors import ModelError, ToolError
from glowbridge.core.strings import format_shape, listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.graph.weight_store import large_store

# Older versions of transformers saved these buffers. Current ones compute them from the config.
_DERIVED = re.compile(
    r"(.*\.)?(masked_bias|causal_mask|inv_freq|cos_cached|sin_cached|position_ids|_float_tensor)"
)
# Training may leave these heads in the weights, beside the one that the model is saved with.
_OTHER_HEAD = re.compile(
    r"(v_head|value_head|multiple_choice_head|score|classifier|mtp|lm_head|cls\.\w+|predictions"
    r"|sop_classifier|vocab_\w+|(\w+\.)?pooler)(?=\.)"
)
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")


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
        if kind == "timm_wrapper":
            self._check_timm()
        return CONFIG_MAPPING[kind]

    def _check_timm(self) -> None:
        if find_spec("timm") is None:
            raise ToolError(
                f"{self.path} holds a model of timm, and reading it needs that library. "
                "Run: pip install 'glowbridge[timm]'"
            )
        import timm

        # timm would take another name as the address of a model to download.
        if (name := str(self.settings.get("architecture"))) not in timm.list_models():
            raise ModelError(f"{self.path} holds a {name!r}, which this version of timm lacks")

    def tokenizer(self) -> Any:
        """The tokenizer as transformers builds it, or None if the folder has none."""
        if not any(any(self.path.glob(name)) for name in _TOKENIZER_FILES):
            return None
        remedy = "Save it as tokenizer.json, or remove its files and give the bundle token ids"
        with wrap_errors(f"can't read the tokenizer in {self.path}", remedy), quiet():
            return AutoTokenizer.from_pretrained(
                self.path, local_files_only=True, trust_remote_code=False
            )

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
        # timm saves the number of classes twice, and transformers would pass on both.
        arguments = self.settings.get("model_args") or {}
        others = {key: value for key, value in arguments.items() if key != "num_classes"}
        return model_class.from_pretrained(
            self.path,
            **({"model_args": others} if others != arguments else {}),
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


def read_json(path: Path) -> Any:
    """The contents of one of a folder's JSON files, or no settings if it is missing."""
    with wrap_errors(f"can't read {path}"):
        return json.loads(path.read_text("utf-8-sig")) if path.exists() else {}


def labels_of(config: Any) -> tuple[str, ...]:
    """The name of each class. A name that several classes share gets each one's index."""
    names = [str(config.id2label.get(i, f"LABEL_{i}")) for i in range(config.num_labels)]
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def move_to_store(model: torch.nn.Module) -> None:
    """Lets the module read its weights from the store, which has them already for the export."""
    if store := large_store():
        parameters = [x for x in model.parameters() if x.numel()]
        copies = store.mapped_copies([x.numpy(force=True) for x in parameters])
        for parameter, copy in zip(parameters, copies, strict=True):
            parameter.data = torch.from_numpy(copy)


def _check_loading(model: Any, report: Mapping[str, Any], folder: Path) -> list[str]:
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
    parts = dict(model.named_modules())
    heads = [key for key in unused if (head := _OTHER_HEAD.match(key)) and head[0] not in parts]
    missing = set(report["missing_keys"])
    # A base model that was saved from one with a head often lacks its pooler, and runs without.
    if missing and all(key.startswith("pooler.") for key in missing) and model is model.base_model:
        model.pooler, missing = None, set()
    problems = {
        "missing from the weights": [*map(repr, sorted(missing))],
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
    return [f"the bundle leaves out another head that the weights have: {names}."] if heads else []

"""Reads a sentence-transformers folder, without that library.

Its `modules.json` lists a transformer, a pooling, and then any dense layers and normalizations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import normalizers
from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.encoders import Encoder, Tensors, export_encoder
from glowbridge.frontend.huggingface.folder import Folder, read_json
from glowbridge.frontend.huggingface.pooling import POOLINGS, Dense, Normalize, Pooling
from glowbridge.frontend.pytorch.safety.pickles import load_weights_only
from glowbridge.graph.source import Source
from glowbridge.options import ModelOptions
from glowbridge.options.text import TextTask

_OUTPUT = "sentence_embedding"
_LIBRARY = "sentence_transformers."
# Earlier versions saved a switch for each pooling. The results are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Any other value of one of these settings would change the embedding in a way that we don't follow.
_USUAL_SETTINGS: dict[str, object] = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT_ONLY,
    "module_input_name": _OUTPUT,
    **dict.fromkeys(("model_args", "tokenizer_args", "config_args", "processing_kwargs")),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs")),
}


class SentenceTransformer:
    """The modules that a folder lists. The constructor refuses those that can't be compiled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with wrap_errors(f"{path / 'modules.json'} is no list of modules with a type and a path"):
            self._modules = [
                (_kind(entry["type"]), _inside(path, entry["path"]))
                for entry in read_json(path / "modules.json")
            ]
        self._settings = read_json(path / "config_sentence_transformers.json")
        kinds = [kind for kind, _ in self._modules]
        # A cross-encoder is an ordinary classifier, which lists only its transformer.
        self.embeds = kinds != ["Transformer"]
        supported = ("Transformer", "Pooling", "Dense", "Normalize")
        if others := [kind for kind in kinds if kind not in supported]:
            raise self._unsupported(f"the module {listing(map(repr, others))}")
        is_usual = kinds[:2] == [*supported[:2]] and {*kinds[2:]} <= {*supported[2:]}
        if self.embeds and not is_usual:
            raise self._unsupported(f"modules in the order {', '.join(kinds)}")
        self.transformer = self._modules[0][1]

    @staticmethod
    def model_class(folder: Folder) -> Any:
        """The library loads the model without its head or decoder, whatever it was saved as."""
        config_class = folder.config_class()
        found = MODEL_FOR_TEXT_ENCODING_MAPPING.get(config_class, None)
        return found or MODEL_MAPPING[config_class]

    def export(self, model: Any, options: ModelOptions, folder: Folder) -> Source:
        prompts = self._settings.get("prompts") or {}
        default = self._settings.get("default_prompt_name")
        with wrap_errors(f"can't read the modules of {self._path}"):
            prompt = (prompts[default] or "") if default else ""
            tokenizer = self._tokenizer(folder)
            layers = [self._layer(kind, path) for kind, path in self._modules[2:]]
            pooling = self._pooling(self._modules[1][1], prompt, tokenizer)
        head = _Head(pooling, layers, self._settings.get("truncate_dim"))
        task = TextTask("embed", _OUTPUT, prompt)
        source = export_encoder(Encoder(model, tokenizer, task, True, head), options)
        if prompt or not (named := [f"{k!r} is {x!r}" for k, x in prompts.items() if x]):
            return source
        notice = f"the model has prompts, which you put before a text yourself: {listing(named)}."
        return replace(source, notices=(*source.notices, notice))

    def _tokenizer(self, folder: Folder) -> Any:
        files = sorted(folder.path.glob("sentence_*_config.json"))
        settings = self._config(files[0]) if files else {}
        if (tokenizer := folder.tokenizer()) is None:
            return None
        tokenizer.model_max_length = settings.get("max_seq_length") or tokenizer.model_max_length
        if settings.get("do_lower_case"):
            backend = tokenizer.backend_tokenizer
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        return tokenizer

    def _pooling(self, path: Path, prompt: str, tokenizer: Any) -> Pooling:
        settings = self._config(path / "config.json", required=True)
        switched = [mode for switch, mode in _SWITCHES.items() if settings.get(switch)]
        modes = settings.get("pooling_mode") or switched or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        for mode in (mode for mode in modes if mode not in POOLINGS):
            raise self._unsupported(f"the pooling mode {mode!r}")
        if not prompt or settings.get("include_prompt", True):
            return Pooling(modes, skipped=0)
        ids = tokenizer(prompt)["input_ids"]
        return Pooling(modes, skipped=len(ids) - (ids[-1] in tokenizer.all_special_ids))

    def _layer(self, kind: str, path: Path) -> torch.nn.Module:
        settings = self._config(path / "config.json", required=kind == "Dense")
        if settings.get("module_output_name") not in (None, _OUTPUT):
            raise self._unsupported(f"a {kind} that writes {settings['module_output_name']!r}")
        if kind == "Normalize":
            return Normalize()
        name = settings.get("activation_function", "torch.nn.Tanh")
        activation = getattr(torch.nn, name.rpartition(".")[2], None)
        if not (name.startswith("torch.nn.") and isinstance(activation, type)):
            raise self._unsupported(f"the activation function {name!r}")
        sizes = settings["in_features"], settings["out_features"]
        dense = Dense(
            *sizes, settings.get("bias", True), activation(), settings.get("use_residual")
        )
        file = path / "model.safetensors"
        weights: Any = (
            load_file(file) if file.exists() else load_weights_only(path / "pytorch_model.bin")
        )
        dense.load_state_dict(weights)
        return dense

    def _config(self, path: Path, *, required: bool = False) -> Mapping[str, Any]:
        if required and not path.exists():
            raise ModelError(f"{path} is missing. Download or save the model again")
        settings: dict[str, Any] = read_json(path)
        for key, usual in _USUAL_SETTINGS.items():
            if settings.get(key) and settings[key] != usual:
                raise self._unsupported(f"the setting {key} = {settings[key]!r:.200}")
        return settings

    def _unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"the sentence-transformers model in {self._path} has {what}, which is not supported. "
            "Load it in Python, and pass it to glowbridge.compile with example inputs"
        )


class _Head(torch.nn.Module):
    """Turns the tokens' hidden states into the text's embedding, of at most `width` elements."""

    def __init__(
        self, pooling: Pooling, layers: Sequence[torch.nn.Module], width: int | None
    ) -> None:
        super().__init__()
        self.pooling, self.layers, self._width = pooling, torch.nn.Sequential(*layers), width

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> Tensors:
        return {_OUTPUT: self.layers(self.pooling(states, mask))[:, : self._width]}


def _kind(name: str) -> str:
    """A module's class. The library has moved its own, so only another's keeps its package."""
    return name.rpartition(".")[2] if name.startswith(_LIBRARY) else f"{name} (outside code)"


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"{folder / 'modules.json'} names {name!r}, which is outside its folder")
    return folder / name

"""Finds the task of a folder's model, and hands the model to the module that exports that task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from glowbridge.core.errors import ModelError
from glowbridge.core.strings import listing
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.causal.model import from_causal_model
from glowbridge.frontend.huggingface.encoders import from_classifier, from_encoder, from_tagger
from glowbridge.frontend.huggingface.folder import Folder, move_to_store
from glowbridge.frontend.huggingface.images import from_image_model
from glowbridge.frontend.huggingface.sentence_transformers import SentenceTransformer
from glowbridge.frontend.huggingface.seq2seq.model import from_speech_recognizer, from_translator
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.graph.source import Source
from glowbridge.graph.weight_store import with_weights_stored
from glowbridge.options import ModelOptions, TextOptions

Export = Callable[[Any, ModelOptions, Folder], Source]


@dataclass(frozen=True)
class Task:
    """One kind of model that a folder can hold."""

    models: Any  # transformers' mapping from a configuration's class to the model's class
    export: Export


def _from_base_model(model: Any, options: ModelOptions, folder: Folder) -> Source:
    export = from_image_model if model.main_input_name == "pixel_values" else from_encoder
    return export(model, options, folder)


_CAUSAL = Task(
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    lambda model, options, _: from_causal_model(model, options),
)
# A class that serves several tasks gets the first of them.
TASKS = (
    _CAUSAL,
    Task(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, from_translator),
    Task(transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, from_speech_recognizer),
    Task(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, from_classifier),
    Task(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, from_tagger),
    Task(transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING, from_encoder),
    Task(transformers.MODEL_FOR_MASKED_LM_MAPPING, from_encoder),
    Task(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, from_image_model),
    Task(transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING, from_image_model),
    Task(transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, from_encoder),
    Task(transformers.MODEL_MAPPING, _from_base_model),
    Task(transformers.MODEL_FOR_PRETRAINING_MAPPING, _from_base_model),
)


def from_model_folder(path: Path, options: ModelOptions) -> Source:
    """Reads the folder's model, and attaches its `tokenizer.json` unless the task brings one."""
    with wrap_errors(f"can't read the model in {path}"), quiet():
        folder, export, model_class = _read(path)
        model, notices = folder.load_model(model_class)
    source = export(model, options, folder)
    source = replace(source, proto=with_weights_stored(source.proto))
    move_to_store(model)
    tokenizer = path / "tokenizer.json"
    text = source.text or (TextOptions(tokenizer) if tokenizer.is_file() else None)
    return replace(source, text=text, notices=(*notices, *source.notices))


def _read(path: Path) -> tuple[Folder, Export, Any]:
    """Returns the model's own folder, the function that exports it, and its class."""
    if (path / "modules.json").exists() and (modules := SentenceTransformer(path)).embeds:
        folder = Folder.read(modules.transformer)
        return folder, modules.export, modules.model_class(folder)
    folder = Folder.read(path)
    config_class, saved_as = folder.config_class(), folder.architectures
    # BERT and its relatives can be causal, but are not unless their configuration says so.
    if not saved_as and config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        settings = config_class.from_dict(dict(folder.settings))
        if not (settings.is_encoder_decoder or getattr(settings, "is_decoder", False)):
            return folder, _from_base_model, transformers.MODEL_MAPPING[config_class]
    # Such a model's decoder alone is a causal model too, but it was saved whole.
    is_whole = folder.settings.get("is_encoder_decoder") and not saved_as
    for task in TASKS:
        if is_whole and task is _CAUSAL:
            continue
        found = task.models.get(config_class, ())
        for model_class in found if isinstance(found, tuple) else (found,):
            if not saved_as or model_class.__name__ in saved_as:
                return folder, task.export, model_class
    raise ModelError(
        f"{folder.path} holds a {listing(saved_as or [config_class.model_type])}, whose task is "
        "not supported. Load it in Python, and pass it to glowbridge.compile with example inputs"
    )

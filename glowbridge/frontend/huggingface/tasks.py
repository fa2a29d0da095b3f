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
from glowbridge.frontend.huggingface.folder import Folder, move_to_store
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.graph.source import Source
from glowbridge.graph.weight_store import with_weights_stored
from glowbridge.options import ModelOptions, TextOptions


@dataclass(frozen=True)
class Task:
    """One kind of model that a folder can hold."""

    models: Any  # transformers' mapping from a configuration's class to the model's class
    export: Callable[[Any, ModelOptions, Folder], Source]


# A class that serves several tasks gets the first of them.
TASKS = (
    Task(
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        lambda model, options, _: from_causal_model(model, options),
    ),
)


def from_model_folder(path: Path, options: ModelOptions) -> Source:
    """Reads the folder's model, and attaches its `tokenizer.json` unless the task brings one."""
    with wrap_errors(f"can't read the model in {path}"), quiet():
        folder = Folder.read(path)
        task, model_class = _find_task(folder)
        model, notices = folder.load_model(model_class)
    source = task.export(model, options, folder)
    source = replace(source, proto=with_weights_stored(source.proto))
    move_to_store(model)
    tokenizer = path / "tokenizer.json"
    text = source.text or (TextOptions(tokenizer) if tokenizer.is_file() else None)
    return replace(source, text=text, notices=(*notices, *source.notices))


def _find_task(folder: Folder) -> tuple[Task, Any]:
    """Returns the task and the class that the model was saved as."""
    config_class, saved_as = folder.config_class(), folder.architectures
    for task in TASKS:
        found = task.models.get(config_class, ())
        for model_class in found if isinstance(found, tuple) else (found,):
            if not saved_as or model_class.__name__ in saved_as:
                return task, model_class
    raise ModelError(
        f"{folder.path} holds a {listing(saved_as or [config_class.model_type])}, which is no "
        "causal language model. Load it in Python, and pass it to glowbridge.compile with example "
        "inputs"
    )

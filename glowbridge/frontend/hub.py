"""Downloads a model from the Hugging Face Hub, when MODEL is an id or an hf:// address.

Only the files that a compile reads are downloaded, into the cache of `huggingface_hub`.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glowbridge.core.errors import ModelError
from glowbridge.core.reads import note_folder

# An id without an owner has no dot, so that `model.onx` stays a mistyped file.
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*|\w[\w-]*", re.ASCII)
# `Path` turns the two slashes after `hf:` into one.
_FILE_ADDRESS = re.compile(r"hf:/{1,2}([^/]+/[^/]+)/(.+)")
_FILE_SUFFIX = re.compile(r".*\.(onnx|pth?|pt2|ckpt|bin|safetensors|tflite|pb|h5|keras|json)", re.I)

_DESCRIPTIONS = ["config.json", "modules.json"]
_SETTINGS = [
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("config_sentence_transformers.json", "sentence_*_config.json"),
]
_SAFETENSORS = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
_PICKLES = ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"]
_VOCABULARIES = ["vocab.txt", "vocab.json", "merges.txt", "*.model", "*.spm"]
_MODULE_FOLDERS = "[0-9]*_*/"  # sentence-transformers keeps each module in one, such as `2_Dense`.


def is_hub_id(model: object) -> bool:
    """Whether `model` looks like an id, and not like a path that exists or was mistyped."""
    if not isinstance(model, str | os.PathLike):
        return False
    path = Path(model)
    if not _ID.fullmatch(path.as_posix()) or _FILE_SUFFIX.fullmatch(path.name):
        return False
    return not os.path.lexists(path.parts[0])


def is_hub_file(model: object) -> bool:
    """Whether `model` is the address of one file, as in `hf://OWNER/NAME/model.onnx`."""
    is_path = isinstance(model, str | os.PathLike)
    return is_path and bool(_FILE_ADDRESS.fullmatch(Path(str(model)).as_posix()))


def download_file(address: Path) -> tuple[Path, str]:
    """Returns the file in the cache, and its revision."""
    from huggingface_hub import snapshot_download

    found = _FILE_ADDRESS.fullmatch(address.as_posix())
    assert found is not None
    model_id, file = found.groups()
    with _explaining_errors(f"hf://{model_id}/{file}"):
        # The weights of a large ONNX model are in a file whose name starts with the model's.
        folder = Path(snapshot_download(model_id, allow_patterns=f"{glob.escape(file)}*"))
    if not (folder / file).is_file():
        raise ModelError(f"{model_id} on the Hugging Face Hub has no file {file}. Check its path")
    return folder / file, folder.name


def download(model_id: str) -> Path:
    """Returns the model's folder in the cache. The folder's name is the revision."""
    from huggingface_hub import snapshot_download  # It is slow to import.

    with _explaining_errors(model_id):
        folder = Path(snapshot_download(model_id, allow_patterns=_DESCRIPTIONS))

        def fetch(names: list[str], places: list[str]) -> None:
            # The library warns if no file matches, so the descriptions are always asked for.
            patterns = [place + name for place in places for name in (*_DESCRIPTIONS, *names)]
            snapshot_download(model_id, revision=folder.name, allow_patterns=patterns)

        if not any((folder / name).exists() for name in _DESCRIPTIONS):
            raise ModelError(
                f"{model_id} on the Hugging Face Hub has no config.json, so it is no model of "
                f"transformers or timm. Name the model's own file, as in hf://{model_id}/model.onnx"
            )
        modules = [_MODULE_FOLDERS] if (folder / "modules.json").exists() else []
        fetch([*_SETTINGS, *_SAFETENSORS], ["", *modules])
        parts = [path.parent for path in folder.glob(f"{_MODULE_FOLDERS}config.json")]
        for part in (folder, *parts):
            place = "" if part == folder else f"{part.name}/"
            older = [] if any(part.glob("model*.safetensors")) else _PICKLES
            if older := older + ([] if (part / "tokenizer.json").exists() else _VOCABULARIES):
                fetch(older, [place])
    note_folder(folder)
    return folder


@contextmanager
def _explaining_errors(model_id: str) -> Iterator[None]:
    """Hides the library's progress bars, and turns its errors into one line with the cause."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            yield
    except ModelError:
        raise
    except Exception as error:  # The errors of its HTTP client have no base class but this.
        raise ModelError(
            f"there is no file or folder {model_id}, and it can't be downloaded from the "
            f"Hugging Face Hub: {_cause(error)}"
        ) from error


def _cause(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its terms on its page, and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no such model was found. Check the name; for a private model, run `hf auth login`"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the server answered {error.response.status_code} {error.response.reason_phrase}"
    detail = f"{type(error).__name__}: {str(error).partition(os.linesep)[0]:.200}"
    if type(error).__module__.startswith("httpx"):
        return f"the server can't be reached ({detail}). Check the network, or pass a folder"
    return detail

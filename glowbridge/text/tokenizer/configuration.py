"""Reads the JSON files that Hugging Face saves beside a model or a tokenizer."""

import json
from pathlib import Path
from typing import Any

from glowbridge.core.errors import ModelError


def read_config(path: Path) -> dict[str, Any]:
    """Returns the file's settings, of which there are none if it is missing."""
    if not path.is_file():
        return {}
    try:
        contents = json.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(
            f"can't read {path}, which may name the model's special tokens: {error}; "
            "repair it, or move it out of that folder"
        ) from error
    return contents if isinstance(contents, dict) else {}

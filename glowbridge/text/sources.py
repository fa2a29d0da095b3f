"""Renders a text bundle's tokenizer, loader and program."""

import re
from pathlib import Path
from typing import Any

from glowbridge.bundle.folder import BANNER
from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.text import DEFAULT_DECODING
from glowbridge.loader.sources import render_templates
from glowbridge.text.tokenizer import Translation
from glowbridge.text.tokenizer.framing import Frame
from glowbridge.toolchain import CPP_ROOT

_TEMPLATES = Path(__file__).parent / "templates"
_PREFIX = "glowbridge_text_"


def render_tokenizer(name: str, translation: Translation, frame: Frame) -> dict[str, bytes]:
    """The tokenizer, which needs no model, and a copy of each header that text bundles include."""
    context = {"name": name, "translation": translation, "frame": frame}
    sources = render_templates(_TEMPLATES / "tokenizer", context)
    for header in sorted((CPP_ROOT / "include" / "glowbridge" / "text").iterdir()):
        text = re.sub('(?m)^#include "', rf"\g<0>{_PREFIX}", header.read_text("utf-8"))
        sources[_PREFIX + header.name] = f"// {BANNER}\n{text}".encode()
    return sources


def render_loader(manifest: Manifest, **facts: Any) -> dict[str, bytes]:
    carried = {state.input for state in manifest.states}
    context = {
        **dict(manifest),
        **facts,
        "decoding": DEFAULT_DECODING,
        "state_inputs": [tensor for tensor in manifest.inputs if tensor.name in carried],
        "state_outputs": [state.output for state in manifest.states],
    }
    return render_templates(_TEMPLATES / "loader", context)

"""What the front end hands on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx

from glowbridge.network import Array


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Nothing changes `proto`: it is verification's reference."""

    proto: onnx.ModelProto
    name: str  # the file's stem, the graph's name or the module's class
    kind: Literal["onnx", "pytorch"]
    examples: Mapping[str, Array] = field(default_factory=dict)
    # Runs a model that wasn't given as ONNX in its own framework, on tensors named as in `proto`.
    run_original: Callable[[Mapping[str, Array]], dict[str, Array]] | None = None
    notices: tuple[str, ...] = ()

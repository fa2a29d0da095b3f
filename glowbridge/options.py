"""What the user asked for, parsed. Each stage takes only its own part."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from numpy.typing import ArrayLike

from glowbridge.targets import Target

Optimize = Literal["speed", "size"]


@dataclass(frozen=True)
class InputShape:
    """The value of one `--shape` flag."""

    dims: tuple[int, ...]
    dtype: str | None = None


@dataclass(frozen=True)
class ModelOptions:
    """How to read the model: these change what the bundle computes."""

    shapes: Mapping[str, InputShape] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, ArrayLike] = field(default_factory=dict)
    state_pairs: Mapping[str, str] = field(default_factory=dict)  # input name -> output name
    lift_state: bool = True


@dataclass(frozen=True)
class BuildOptions:
    """How to build the object: these leave the results as they are."""

    name: str  # a C identifier
    target: Target
    optimize: Optimize = "speed"
    cc: str | None = None

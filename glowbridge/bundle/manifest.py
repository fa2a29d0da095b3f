"""The manifest, `NAME.json`. Keys may be added; none may be removed or change its meaning."""

from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from glowbridge.bundle.compiled import IndexCheck

FORMAT = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Memory(_Record):
    """The sizes of the three regions, in bytes."""

    constant: NonNegativeInt
    mutable: NonNegativeInt
    activations: NonNegativeInt
    alignment: NonNegativeInt
    activations_lower_bound: int | None = None
    code: int | None = None


class Tensor(_Record):
    """An input or output in the mutable region."""

    name: str  # the model's own, whatever it contains
    dtype: str  # NumPy's name
    shape: tuple[NonNegativeInt, ...]
    offset: NonNegativeInt
    macro: str  # the header's name for the offset
    accessor: str  # the loader's name for the tensor


class StatePair(_Record):
    """An output that `step` carries to an input."""

    input: str
    output: str
    lifted: bool = False
    reset_offset: NonNegativeInt | None = None  # in the constant region; None for all zeros


class Manifest(_Record):
    """Everything that a program needs to know about a bundle."""

    format: int = FORMAT
    name: str
    backend: str
    target: str
    cpu_features: tuple[str, ...] = ()
    optimize: str
    memory: Memory
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    states: tuple[StatePair, ...] = ()
    streamable: bool = False
    index_checks: tuple[IndexCheck, ...] = ()
    notices: tuple[str, ...] = ()
    source: dict[str, Any] = {}  # how to get the reference again: the model's kind and its flags
    checksums: dict[str, str] = {}  # file name -> SHA-256

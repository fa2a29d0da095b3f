"""Describes a call of one of the C functions that read a text in one go, and its result."""

from dataclasses import dataclass
from typing import Literal

from glowbridge.runtime.regions import Region

Function = Literal["run_text", "run_pair", "embed", "classify", "tag"]
TAG_SIZE = 12  # The bytes of a `glowbridge_tag`, which is a label, a start and an end as uint32.


@dataclass(frozen=True)
class Reading:
    function: Function
    text: bytes
    pair: bytes | None = None
    output_size: int = 0  # The bytes for the embedding, the logits or the tags.


@dataclass(frozen=True)
class ReadingResult:
    status: int
    dropped: int
    count: int  # The number of tags.
    output: bytes
    mutable: Region

"""Parses the memory layout out of the C header that Glow's `model-compiler` writes."""

import re
from dataclasses import dataclass

# Glow puts a number after the name of an output that is constant.
_PLACEHOLDER = re.compile(
    r'Name: "(?P<name>\w+?)(?:__\d+)?"\s*//\s*Type: (?P<type>[^\n<]+)<.*\s*//.*\s*'
    r"//\s*Size: (?P<size>\d+) \(bytes\)\s*//\s*Offset: (?P<offset>\d+)"
)
_SIZE = re.compile(r"^#define \w+?_(CONSTANT|MUTABLE|ACTIVATIONS)_MEM_SIZE +(\d+)", re.MULTILINE)
_NUMPY_NAMES = {"float": "float32", "index32": "int32", "index64": "int64"}


@dataclass(frozen=True)
class Placeholder:
    """An input or output of Glow's bundle, and its place in the mutable region."""

    dtype: str  # NumPy's name, or else Glow's
    size: int  # in bytes
    offset: int


@dataclass(frozen=True)
class Header:
    placeholders: dict[str, Placeholder]
    constant_size: int
    mutable_size: int
    activations_size: int


def parse_header(text: str) -> Header | None:
    """Returns None if the text is not the header of a bundle with Glow's static API."""
    sizes = {region: int(size) for region, size in _SIZE.findall(text)}
    placeholders = {
        found["name"]: Placeholder(
            _NUMPY_NAMES.get(found["type"], found["type"]), int(found["size"]), int(found["offset"])
        )
        for found in _PLACEHOLDER.finditer(text)
    }
    if len(sizes) < 3:
        return None
    return Header(placeholders, sizes["CONSTANT"], sizes["MUTABLE"], sizes["ACTIVATIONS"])

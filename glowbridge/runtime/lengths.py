"""Reads run-time lengths off the shapes of the caller's arrays, and words the errors about them."""

from collections.abc import Mapping

import numpy as np

from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import InputError


def lengths_of(manifest: Manifest, arrays: Arrays) -> dict[str, int]:
    """Return the lengths that the inputs give. Raise if one is out of bounds, or two disagree."""
    bounds = {length.name: length for length in manifest.lengths}
    found: dict[str, int] = {}
    places: dict[str, str] = {}
    for tensor in manifest.inputs:
        if not tensor.lengths or (array := arrays.get(tensor.name)) is None:
            continue
        if array.ndim != len(tensor.shape):
            raise wrong_shape(tensor, array)
        for axis, name in tensor.lengths.items():
            size, place = array.shape[axis], f"along axis {axis} of input {tensor.name!r}"
            low, high = bounds[name].low, bounds[name].high
            if not low <= size <= high:
                wider = f"--dim {name}={min(low, size)}..{max(high, size)}"
                raise InputError(
                    f"the length {name!r} is {size} {place}, but the bundle takes {low} to {high}"
                    + (f"; for more, compile it with {wider}" if size else "")
                )
            if found.setdefault(name, size) != size:
                raise InputError(
                    f"the length {name!r} is {found[name]} {places[name]}, but {size} {place}; "
                    "they must be equal"
                )
            places.setdefault(name, place)
    return found


def wrong_shape(tensor: Tensor, array: Array) -> InputError:
    return InputError(
        f"input {tensor.name!r} has shape {array.shape}, but the bundle takes {shape_text(tensor)}"
    )


def shape_text(tensor: Tensor) -> str:
    """Format a shape as Python does a tuple, with the name of the length on each open axis."""
    return f"({', '.join(map(str, tensor.dims))}{',' * (len(tensor.dims) == 1)})"


def empty_inputs(manifest: Manifest, lengths: Mapping[str, int]) -> dict[str, Array]:
    """Return an empty array for each input that the caller may leave out, at these lengths."""
    lowest = {length.name: length.low for length in manifest.lengths} | dict(lengths)
    return {
        tensor.name: np.zeros(tensor.shape_at(lowest), tensor.dtype)
        for tensor in manifest.inputs
        if any(lowest[name] == 0 for name in tensor.lengths.values())
    }


def describe_bad_length(manifest: Manifest) -> str:
    """Explain a BAD_LENGTH from a call whose given lengths were all within their bounds."""
    bounds = [
        f"{length.name!r} has room for {length.low} to {length.high}"
        for length in manifest.lengths
        if length.is_computed
    ]
    problem = "a length that the model computes from these inputs is out of its bounds"
    return "; ".join([problem, *bounds, "compile the model with a wider --dim"])

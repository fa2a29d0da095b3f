"""Validates the inputs that a caller gives a `Bundle`, and words the errors about them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from glowbridge.bundle.compiled import IndexCheck
from glowbridge.bundle.manifest import Manifest, Steps, Tensor
from glowbridge.core.arrays import Array, Arrays, in_precision_of, lacks_only_ones, match_inputs
from glowbridge.core.errors import InputError
from glowbridge.runtime.conversion import quantized
from glowbridge.runtime.lengths import empty_inputs, lengths_of, shape_text, wrong_shape
from glowbridge.runtime.streams import check_stream_shapes, checked_length, shapes_at

_MOST_LAYERS_NAMED = 5


def checked_inputs(
    manifest: Manifest,
    mapping: Mapping[str, ArrayLike] | None,
    arrays: Mapping[str, ArrayLike],
    steps: Steps | None = None,
    *,
    is_signal: bool = False,
    convert: bool = False,
) -> dict[str, Array]:
    """Return the given inputs as arrays, or raise `InputError` for a wrong name, type or shape.

    State inputs are optional, and so are inputs with a run-time length of 0. With `steps`, inputs
    may be shorter along their time axis, as long as they all have the same length. A stream's are
    one block, or with `is_signal` a whole signal. With `convert`, a quantized input takes real
    values.
    """
    tensors = {tensor.name: tensor for tensor in manifest.inputs}
    if mapping is None:
        mapping = {}
    if not isinstance(mapping, Mapping):
        raise InputError(
            f"got a {type(mapping).__name__} with no input's name; "
            f"give keywords or one mapping. {_describe_inputs(manifest)}"
        )
    if twice := [name for name in arrays if name in mapping]:
        raise InputError(f"input {twice[0]!r} is given both in the mapping and by keyword")
    given = {**mapping, **arrays}
    if unknown := [name for name in given if name not in tensors]:
        raise InputError(f"there is no input {unknown[0]!r}. {_describe_inputs(manifest)}")
    typed = {name: _typed(tensors[name], value, convert) for name, value in given.items()}
    typed = empty_inputs(manifest, lengths_of(manifest, typed)) | typed
    optional = _optional(manifest)
    if missing := [name for name in tensors if name not in typed and name not in optional]:
        raise InputError(f"missing input {', '.join(_describe(tensors[n]) for n in missing)}")
    found = lengths_of(manifest, typed)
    shapes = {name: tensors[name].shape_at(found) for name in typed}
    if manifest.stream:
        check_stream_shapes(manifest, typed, is_signal=is_signal)
        shapes |= shapes_at(manifest, checked_length(manifest, typed, is_signal=is_signal))
    axes = {name: axis for name, axis in steps.axes.items() if name in typed} if steps else {}
    lengths = [typed[name].shape[at] for name, at in axes.items() if at < typed[name].ndim]
    if steps and lengths and 0 < lengths[0] < steps.most:
        for name, at in axes.items():
            shapes[name] = (*shapes[name][:at], lengths[0], *shapes[name][at + 1 :])
    for name, array in typed.items():
        if array.shape != shapes[name] and tensors[name].lengths:
            raise wrong_shape(tensors[name], array)
        if array.shape != shapes[name]:
            rule = f"; a step's inputs share one length, from 1 to {steps.most}" if steps else ""
            raise InputError(
                f"input {name!r} has shape {array.shape}, but the bundle takes {shapes[name]}"
                + (rule if name in axes else "")
            )
    return typed


def calls_from_files(manifest: Manifest, given: Arrays) -> dict[str, Arrays]:
    """Return the checked inputs of each call in `--inputs`, keyed as `match_inputs` keys them."""
    tensors = {tensor.name: tensor for tensor in manifest.inputs}
    for name, record in manifest.stream.inputs.items() if manifest.stream else ():
        # A stream's file holds a whole signal, of any length.
        tensors[name] = tensors[name].model_copy(update={"lengths": {record.axis: name}})
    needed = [name for name in tensors if name not in _optional(manifest)]
    calls: dict[str, Arrays] = {}
    for file, arrays in match_inputs(given, needed, _optional(manifest)).items():
        try:
            fitted = {k: _fitted(tensors[k], x) if k in tensors else x for k, x in arrays.items()}
            calls[file] = checked_inputs(manifest, fitted, {}, is_signal=True)
        except InputError as error:
            raise InputError(f"{file}: {error}" if file else str(error)) from error
    return calls


def _optional(manifest: Manifest) -> set[str]:
    """Name the inputs that keep their value if a call leaves them out."""
    return {state.input for state in manifest.states} | {*filter(None, [manifest.seed])}


def _fitted(tensor: Tensor, array: Array) -> Array:
    """Give a saved sample the input's precision, and any axes of length 1 that it lacks."""
    if tensor.lengths:
        ones = tuple(axis for axis, dim in enumerate(tensor.dims) if dim == 1)
        if 0 < (lacking := len(tensor.shape) - array.ndim) <= len(ones):
            array = np.expand_dims(array, ones[:lacking])
    elif lacks_only_ones(array.shape, tensor.shape):
        array = array.reshape(tensor.shape)
    return in_precision_of(tensor.name, array, np.dtype(tensor.dtype))


def describe_bad_index(checks: Sequence[IndexCheck], inputs: Arrays) -> str:
    """Explain which input or layer made the entry point report an index out of range."""
    suspects = []
    for check in checks:
        if check.input is None or check.input not in inputs:
            suspects.append(f"layer {check.layer!r} takes {check.low} to {check.high}")
            continue
        values = inputs[check.input]
        outside = np.argwhere((values < check.low) | (values > check.high))
        if len(outside):
            place = outside[0].tolist()
            return (
                f"input {check.input!r} holds {values[tuple(place)]} at {place}, "
                f"but layer {check.layer!r} takes only {check.low} to {check.high}"
            )
    problem = "an index that the model computes from these inputs is out of range"
    return "; ".join([problem, *suspects[:_MOST_LAYERS_NAMED]])


def _describe(tensor: Tensor) -> str:
    return f"{tensor.name!r} ({tensor.dtype}, shape {shape_text(tensor)})"


def _describe_inputs(manifest: Manifest) -> str:
    return f"The bundle takes {', '.join(map(_describe, manifest.inputs)) or 'no inputs'}"


def _typed(tensor: Tensor, value: ArrayLike, convert: bool) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {_describe(tensor)} was not given an array: {error}") from error
    real_kinds = "f" if hasattr(value, "dtype") else "fiu"
    if convert and tensor.scale is not None and array.dtype.kind in real_kinds:
        return quantized(tensor, array)
    if not hasattr(value, "dtype"):
        # A float such as 1.0 could be meant as a real value, not as a quantized one.
        if tensor.scale is not None and array.dtype.kind == "f":
            raise _wrong_type(tensor, array)
        array = _from_python(tensor, array)
    elif array.dtype.newbyteorder("=") != tensor.dtype:
        raise _wrong_type(tensor, array)
    return array


def _wrong_type(tensor: Tensor, array: Array) -> InputError:
    cast = f".astype({tensor.dtype!r})"
    fix = f"convert it with {cast}"
    if tensor.scale is not None:
        limits, zero = np.iinfo(tensor.dtype), tensor.zero_point or 0
        steps = f"x / {np.float32(tensor.scale)!s}) {'-' if zero < 0 else '+'} {abs(zero)}"
        formula = f"numpy.clip(numpy.rint({steps}, {limits.min}, {limits.max}){cast}"
        if array.dtype.kind == "f":
            fix = "it is quantized, so pass convert=True in Python, or give real values x as "
            fix += formula
        else:
            fix = (
                f"if these are already its integers, from {limits.min} to {limits.max}, {fix}. "
                f"If not, it is quantized, so give real values x as {formula}"
            )
    return InputError(
        f"input {tensor.name!r} is {array.dtype.name}, but the bundle takes {tensor.dtype}; {fix}"
    )


def _from_python(tensor: Tensor, array: Array) -> Array:
    """Convert Python numbers, which have no fixed width, to the tensor's type if they fit it."""
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"input {_describe(tensor)} was given {array.dtype.name} values, not such numbers"
        )
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype)
    if array.dtype.kind == converted.dtype.kind == "f":
        # Rounding is acceptable, but overflow is not.
        lost = np.isinf(converted) != np.isinf(array)
    else:
        lost = converted.astype(object) != array.astype(object)
    if np.any(lost):
        raise InputError(
            f"input {tensor.name!r} holds {array[lost][0]}, which its type, {tensor.dtype}, can't"
        )
    return converted

"""Checks `--stream` and `--window` against the model's inputs, and finds the largest block."""

import shlex
from dataclasses import replace

from glowbridge.core.errors import UsageError
from glowbridge.core.strings import counted, format_shape, listing
from glowbridge.graph.source import Source
from glowbridge.options import Bounds, InputShape, ModelOptions


def refuse_glow(options: ModelOptions, backend: str | None, flag: str = "--backend") -> None:
    """Raise if `flag` has chosen Glow for a stream."""
    if options.stream and backend == "glow":
        raise UsageError(
            f"the Glow back end can't do --stream, which needs ring buffers. Leave out {flag} glow"
        )


def without_ranges(options: ModelOptions) -> ModelOptions:
    """Give each range in `--dim` its upper bound, which for time is the largest block."""
    dims = {k: size.high if isinstance(size, Bounds) else size for k, size in options.dims.items()}
    shapes = dict(options.shapes)
    for name, shape in options.shapes.items():
        time = options.stream.get(name or next(iter(options.stream)))
        times = () if time is None else (time, time + len(shape.dims))
        for axis, dim in shape.names.items():
            if axis in times:  # The model is read at other lengths, so the name must not fix it.
                dims.pop(dim, None)
            elif isinstance(options.dims[dim], Bounds):
                raise _range_beside_time(dim, options)
        names = {axis: dim for axis, dim in shape.names.items() if axis not in times}
        shapes[name] = InputShape(shape.dims, shape.dtype, names)
    return replace(options, shapes=shapes, dims=dims)


def check_ranges(source: Source, given: ModelOptions) -> None:
    """Refuse a range for a dimension of the model that is no time axis."""
    for value in source.proto.graph.input:
        dims, time = value.type.tensor_type.shape.dim, given.stream.get(value.name)
        for axis, dim in enumerate(dims):
            is_time = time in (axis, axis - len(dims))
            if isinstance(given.dims.get(dim.dim_param), Bounds) and not is_time:
                raise _range_beside_time(dim.dim_param, given)


def _range_beside_time(dim: str, options: ModelOptions) -> UsageError:
    return UsageError(
        f"--dim {dim}={options.dims[dim]} leaves open an axis that --stream doesn't name, but only "
        "time can vary in a stream. Give it one size, or name it with --stream if it is time"
    )


def check_window(name: str, size: int, wanted: int, options: ModelOptions) -> None:
    if options.window and size != wanted:
        raise UsageError(
            f"the model is fixed at {size} positions of {name!r}, which --window {options.window} "
            "doesn't give it. Pass the model's own length, or export it with an open time axis"
        )


def declared_shapes(source: Source, options: ModelOptions) -> dict[str, list[int | str]]:
    """Return the streamed inputs' sizes and named dimensions, in the model's order."""
    graph = source.proto.graph
    fixed = {*(tensor.name for tensor in graph.initializer), *options.constants}
    inputs = {x.name: x.type.tensor_type for x in graph.input if x.name not in fixed}
    for name in options.stream.keys() - inputs.keys():
        known = listing(map(repr, inputs))
        raise UsageError(f"--stream names {name!r}, but the model's inputs are {known}")
    declared: dict[str, list[int | str]] = {}
    for name, tensor in inputs.items():
        if (axis := options.stream.get(name)) is None:
            continue
        declared[name] = [d.dim_value if d.dim_value > 0 else d.dim_param for d in tensor.shape.dim]
        if not tensor.HasField("shape") and name in options.shapes:
            declared[name] = [""] * len(options.shapes[name].dims)
        rank, shape = len(declared[name]), options.shapes.get(name)
        if not -rank <= axis < rank and (shape or tensor.HasField("shape")):
            raise UsageError(
                f"--stream {name}={axis} names no axis: {name!r} has {counted(rank, 'dimension')}. "
                f"Give the one that is time, from 0 to {rank - 1}, or -1 for the last"
            )
        if shape and len(shape.dims) != rank:
            raise UsageError(f"--shape {name}={shape} must have {counted(rank, 'dimension')}")
    return declared


def block_size(name: str, declared: dict[str, list[int | str]], options: ModelOptions) -> int:
    axis = options.stream[name]
    if name in options.shapes:
        return options.shapes[name].dims[axis]
    size = declared[name][axis] if declared[name] else ""
    sizes = {
        dim: given
        for other in declared.keys() & options.shapes.keys()
        for dim, given in zip(declared[other], options.shapes[other].dims, strict=True)
        if dim
    }
    found = options.dims.get(size, sizes.get(size)) if isinstance(size, str) else size
    if isinstance(found, int):
        return found
    pattern = format_shape(dim if isinstance(dim, int) else "N" for dim in declared[name] or "NN")
    raise UsageError(
        f"the time axis of {name!r} is open. Give it the size of the largest block, with "
        f"--shape {shlex.quote(f'{name}={pattern}')}"
    )

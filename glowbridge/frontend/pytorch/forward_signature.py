"""Flattens the nested arguments and results of a module's `forward` into named tensors.

A tensor is named by its path, so the tuple argument `hx` gives `hx_0` and `hx_1`. These names
become those of the bundle's inputs and outputs.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from glowbridge.core.arrays import UNNAMED
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.options import ModelOptions

_Visitor = Callable[[str, torch.Tensor], torch.Tensor | None]


class ExampleCall:
    """The arguments of an example call, as a template to fill with other tensors."""

    def __init__(self, module: torch.nn.Module, examples: object, options: ModelOptions) -> None:
        self.is_made_up = examples is None  # The flags give shapes, and the values are zeros.
        self._arguments = _bind(_signature(module), examples, options)
        # These are copies, because the exporter would merge a tensor given twice into one input.
        self.inputs = {
            name: tensor.detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in self.tensors_in(self._arguments).items()
        }
        if not self.inputs:
            raise UsageError("the example inputs hold no tensor or array")
        if names := [name for name, tensor in self.inputs.items() if tensor.is_complex()]:
            raise ModelError(
                f"the input {names[0]!r} is complex, but a bundle's tensors are real. Give "
                "torch.view_as_real of it, and call torch.view_as_complex in forward"
            )
        self.blocks = _streamed(self.inputs, options)  # as given; `inputs` has whole signals
        sizes = {name: x.shape[options.stream[name]] for name, x in self.blocks.items()}
        for name, length in options.signal_lengths(sizes).items():
            repeating = torch.arange(length) % sizes[name]
            self.inputs[name] = self.blocks[name].index_select(options.stream[name], repeating)

    @property
    def rest(self) -> dict[str, object]:
        """The arguments with their tensors removed. Every call shares these same objects."""
        return dict(self.arguments(None for _ in self.inputs).arguments)

    def tensors_in(self, arguments: inspect.BoundArguments) -> dict[str, torch.Tensor]:
        """Returns the tensors inside `arguments`, under unique names."""
        tensors: dict[str, torch.Tensor] = {}

        def record(name: str, tensor: torch.Tensor) -> torch.Tensor:
            while name in tensors:
                name += "_"
            tensors[name] = tensor
            return tensor

        _substitute(arguments, record)
        return tensors

    def arguments(self, tensors: Iterable[torch.Tensor | None]) -> inspect.BoundArguments:
        """Fills in `tensors`, in the order of `inputs`. None selects the parameter's default."""
        remaining = iter(tensors)
        return _substitute(self._arguments, lambda _name, _example: next(remaining))


def _streamed(inputs: Mapping[str, torch.Tensor], options: ModelOptions) -> dict[str, torch.Tensor]:
    """Returns the inputs that have the axis that `--stream` names. The pipeline checks the flag."""
    axes = options.stream
    return {
        k: x for k, x in inputs.items() if k in axes and -x.ndim <= axes[k] < x.ndim and x.numel()
    }


def _substitute(arguments: inspect.BoundArguments, visit: _Visitor) -> inspect.BoundArguments:
    """Returns the arguments with each tensor replaced by `visit(name, tensor)`."""
    result = arguments.signature.bind_partial()
    for name, item in arguments.arguments.items():
        parameter = result.signature.parameters[name]
        is_keywords = parameter.kind is parameter.VAR_KEYWORD
        value = _map_tensors(item, "" if is_keywords else name, visit)
        if value is None and item is not None and parameter.default is not parameter.empty:
            value = parameter.default
        result.arguments[name] = value
    return result


def name_outputs(result: object, inputs: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Names the tensors in a result by their keys and fields, or else `output`, `output_0`, ..."""
    found = list(_find_tensors(result, ""))
    if not found:
        raise ModelError(f"forward returns {type(result).__name__}, which holds no tensor")
    outputs: dict[str, torch.Tensor] = {}
    for position, (name, tensor) in enumerate(found):
        name = name or ("output" if len(found) == 1 else f"output_{position}")
        while name in inputs or name in outputs:
            name += "_out"
        if tensor.dtype.is_complex:
            raise ModelError(
                f"the output {name!r} is complex, but a bundle's tensors are real. Return "
                "torch.view_as_real of it, which has the two parts on a last axis"
            )
        outputs[name] = tensor
    return outputs


def with_shapes(examples: Mapping[str, object], options: ModelOptions) -> object:
    """Returns the examples, with zeros in place of those that `--shape` gives another shape."""

    if UNNAMED in options.shapes:
        options = options.with_shape_named([name for name, _ in _find_tensors(examples, "")])

    def reshape(name: str, tensor: torch.Tensor) -> torch.Tensor:
        shape = options.shapes.get(name)
        return tensor.new_zeros(shape.dims) if shape and shape.dims != tensor.shape else tensor

    return _map_tensors(examples, "", reshape)


def _signature(module: torch.nn.Module) -> inspect.Signature:
    """The signature of `forward`, which for TorchScript has to be built from its schema."""
    if not isinstance(module.forward, torch.ScriptMethod):
        return inspect.signature(module.forward)
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for arg in module.forward.schema.arguments[1:]:
        default = arg.default_value if arg.has_default_value() else inspect.Parameter.empty
        parameters.append(inspect.Parameter(arg.name, kind, default=default))
    return inspect.Signature(parameters)


def _bind(
    signature: inspect.Signature, examples: object, options: ModelOptions
) -> inspect.BoundArguments:
    """Binds the example inputs to `forward`, or else the inputs that the flags describe."""
    given = "the example inputs"
    if examples is None:
        options = options.with_shape_named(_needed_parameters(signature))
        given = f"the inputs that --shape names ({', '.join(options.shapes)})"
        examples = _from_flags(signature, options)
    try:
        if isinstance(examples, Mapping):
            return signature.bind(**examples)
        is_several = isinstance(examples, tuple | list)
        return signature.bind(*(examples if is_several else [examples]))  # type: ignore[misc]
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise UsageError(f"{given} don't fit forward({names}): {error}") from error


def _needed_parameters(signature: inspect.Signature) -> list[str]:
    """The parameters without a default, or else the first, which `module(x)` would fill."""
    named = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter for parameter in named if parameter.default is parameter.empty]
    if not named:
        return [*signature.parameters][:1]
    return [parameter.name for parameter in required or named[:1]]


def _from_flags(signature: inspect.Signature, options: ModelOptions) -> dict[str, object]:
    """Builds keyword arguments from `--shape`, as zeros, and from `--const`."""
    parameters = signature.parameters
    shapes = {
        name: shape
        for name, shape in options.shapes.items()
        if name in parameters or name not in options.input_tensors
    }
    if not shapes:
        first = next(iter(parameters), "x")
        raise UsageError(
            "a PyTorch module needs example inputs, or a shape for each tensor that "
            f"forward({', '.join(parameters)}) takes, as in --shape {first}=1x3x224x224, "
            f"or {first}=1x16:int64 for tokens"
        )
    try:
        arrays = {name: np.asarray(content) for name, content in options.constants.items()}
        for name, array in arrays.items():
            arrays[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        for name, shape in shapes.items():
            arrays[name] = np.zeros(shape.dims, shape.dtype or np.float32)
    except (TypeError, ValueError, MemoryError) as error:
        raise UsageError(f"can't make example inputs of the given shapes: {error}") from error
    arguments: dict[str, object] = dict(arrays)
    for name in parameters.keys() - arguments.keys():  # `hx_0` and `hx_1` make the tuple `hx`.
        parts: list[object] = []
        while (part := _join(name, len(parts))) in arguments and part not in parameters:
            parts.append(arguments.pop(part))
        if parts:
            arguments[name] = tuple(parts)
    return arguments


def _join(name: str, key: object) -> str:
    return f"{name}_{key}" if name else str(key)


def _map_tensors(item: Any, name: str, visit: _Visitor) -> Any:
    if isinstance(item, np.ndarray):
        try:
            item = torch.from_numpy(item.copy())
        except (TypeError, ValueError) as error:
            raise UsageError(f"the example input {name!r} is no tensor: {error}") from error
    if isinstance(item, torch.Tensor):
        return visit(name, item)
    if isinstance(item, Mapping):
        return {key: _map_tensors(part, _join(name, key), visit) for key, part in item.items()}
    if isinstance(item, tuple | list):
        keys = getattr(item, "_fields", range(len(item)))
        parts = [_map_tensors(p, _join(name, k), visit) for k, p in zip(keys, item, strict=True)]
        return getattr(item, "_make", type(item))(parts)
    return item


def _find_tensors(item: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield name, item
    elif isinstance(item, Mapping):
        for key, part in item.items():
            yield from _find_tensors(part, _join(name, key))
    elif hasattr(item, "_asdict"):
        yield from _find_tensors(item._asdict(), name)
    elif dataclasses.is_dataclass(item):
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        yield from _find_tensors(fields, name)
    elif isinstance(item, tuple | list):
        for position, part in enumerate(item):
            yield from _find_tensors(part, name and _join(name, position))

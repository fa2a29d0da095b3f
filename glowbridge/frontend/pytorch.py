"""Reads an `nn.Module` in eval mode, and leaves it as the caller had it."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib.util import find_spec

import numpy as np
import torch

from glowbridge.errors import GlowbridgeError, ModelError, ToolError
from glowbridge.frontend.source import Source
from glowbridge.frontend.torch_tensors import Call, name_outputs
from glowbridge.network import Array
from glowbridge.options import ModelOptions


def from_module(module: torch.nn.Module, examples: object, options: ModelOptions) -> Source:
    if find_spec("onnxscript") is None:
        raise ToolError("exporting a module needs onnxscript. Run: pip install 'glowbridge[torch]'")
    from glowbridge.frontend.torch_export import export

    name = type(module).__name__
    _refuse_wrong_exports(module)
    call = Call(module, examples, options)

    def run_original(inputs: Mapping[str, Array]) -> dict[str, Array]:
        with _borrowed(module), _blame(f"{name} fails on its inputs"):
            tensors = []
            for key, example in call.inputs.items():
                content = (
                    inputs[key]
                    if key in inputs
                    else np.reshape(options.constants[key], example.shape)
                )
                tensors.append(torch.from_numpy(np.array(content, order="C")).to(example))
            outputs = name_outputs(call.apply(module, tensors), call.inputs)
            return {key: tensor.numpy(force=True).copy() for key, tensor in outputs.items()}

    with _borrowed(module) as changed, _blame(f"{name} fails on its example inputs"):
        arrays = {key: tensor.numpy(force=True) for key, tensor in call.inputs.items()}
        result = call.apply(module, [tensor.clone() for tensor in call.inputs.values()])
        output_names = list(name_outputs(result, call.inputs))
    with _borrowed(module), _blame(f"PyTorch can't export {name} to ONNX"):
        proto = export(module, call, output_names)
    notices = tuple(
        f"forward changes {path!r}, which the bundle doesn't keep unless it is a recurrent "
        "layer's lifted state. To carry it, pass it to forward and return it."
        for path in changed
    )
    return Source(proto, name, "pytorch", {} if examples is None else arrays, run_original, notices)


def _refuse_wrong_exports(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if isinstance(part, torch.nn.LSTM) and part.proj_size:
            raise ModelError(
                f"layer {path or type(part).__name__!r} is an LSTM with proj_size, which PyTorch "
                "exports wrongly. Write its steps with nn.Linear layers instead"
            )
        if any(map(torch.nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
            raise ModelError(f"layer {path!r} is lazy and has no weights yet. Run the module once")


@contextlib.contextmanager
def _blame(failure: str) -> Iterator[None]:
    """Turn whatever the user's code or the exporter raises into one error."""
    try:
        yield
    except GlowbridgeError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        detail = str(cause).strip().partition("\n")[0][:400]
        raise ModelError(f"{failure}: {type(cause).__name__}: {detail}") from error


@contextlib.contextmanager
def _borrowed(module: torch.nn.Module) -> Iterator[list[str]]:
    """Use the module in eval mode, then undo all that did to it and to the random generator.

    Afterwards the list holds the paths of the tensors that had been changed.
    """
    saved = [
        (path, part, dict(vars(part)), dict(part._buffers), _own_tensors(part))
        for path, part in module.named_modules()
    ]
    contents = {id(t): t.detach().clone() for *_, tensors in saved for t in tensors.values()}
    changed: list[str] = []
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module.eval()
            yield changed
    finally:
        for path, part, attributes, buffers, tensors in saved:
            for key, now in _own_tensors(part).items():
                if key not in tensors or not _same(now, contents[id(tensors[key])]):
                    changed.append(f"{path}.{key}".lstrip("."))
            for store, entries in ((vars(part), attributes), (part._buffers, buffers)):
                store.clear()
                store.update(entries)
            for tensor in tensors.values():
                if not _same(tensor, contents[id(tensor)]):
                    tensor.data = contents[id(tensor)]


def _own_tensors(part: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that a forward pass might change: buffers, and attributes such as `(h, c)`."""
    tensors = {}
    for key, item in (*vars(part).items(), *part._buffers.items()):
        members = enumerate(item) if isinstance(item, tuple) else [(None, item)]
        for position, member in members:
            if isinstance(member, torch.Tensor):
                tensors[key if position is None else f"{key}[{position}]"] = member
    return tensors


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())

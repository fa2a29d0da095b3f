"""Reads the C files of `--custom-op`, and marks the nodes that they compute."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.core.reads import note_read
from glowbridge.core.strings import listing
from glowbridge.graph.custom_ops import MARK, Mark
from glowbridge.graph.onnx_runtime.custom_segments import mark_of, remove_mark
from glowbridge.graph.protos import copy_model, layer_name, walk
from glowbridge.graph.source import Source
from glowbridge.options import ModelOptions

_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"\s*(//.*|/\*.*\*/\s*)?')
_ONCE = re.compile(r"\s*#\s*pragma\s+once\s*")
_MOST_BYTES = 64 << 20


def read_functions(options: ModelOptions) -> dict[str, str]:
    """Returns each operator's source, with the headers beside it pasted in."""
    read = {name: "\n".join(_lines([path], set())) for name, path in options.custom_ops.items()}
    return {**options.kept_functions, **read}


def kept_functions(model: onnx.ModelProto) -> dict[str, str]:
    """Returns the sources in the model that a bundle keeps."""
    return {mark.operator: mark.source for mark in filter(None, map(mark_of, model.graph.node))}


def _lines(includers: Sequence[Path], read_once: set[Path]) -> Iterator[str]:
    path = includers[-1]
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > _MOST_BYTES):
            raise UsageError(f"--custom-op takes a C file of up to 64 MiB, which {path} is not")
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"can't read {path} for --custom-op: {error.strerror}") from error
    note_read(path)
    name = json.dumps(path.name)  # The bundle names no folder of this machine.
    yield f"#line 1 {name}"
    for number, line in enumerate(text.split("\n"), 1):
        if _ONCE.fullmatch(line):
            read_once.add(path.resolve())
            yield ""
        elif (found := _INCLUDE.fullmatch(line)) and (header := path.parent / found[1]).is_file():
            if header.resolve() not in {*read_once, *(x.resolve() for x in includers)}:
                yield from _lines([*includers, header], read_once)
            yield f"#line {number + 1} {name}"
        else:
            yield line


def with_custom_ops(source: Source, functions: Mapping[str, str]) -> Source:
    """Marks the nodes of these operators. No mark that the model came with is left."""
    if not functions and not any(x.name == MARK for n in _nodes(source.proto) for x in n.attribute):
        return source
    model, notices = copy_model(source.proto), list[str]()
    for node in _nodes(model):
        remove_mark(node)
    defined = {f"{function.domain}.{function.name}" for function in model.functions}
    defined |= {f"{kernel.domain}.{kernel.op_name}" for kernel in get_all_opkernel_def()}
    graph = model.graph
    declared = {x.name: x.type.tensor_type for x in (*graph.value_info, *graph.output)}
    for node in graph.node:
        if (operator := _operator(node)) not in functions:
            continue
        outputs = [_declared(declared.get(name)) for name in node.output]
        mark = Mark(operator, functions[operator], outputs, operator in defined)
        node.attribute.append(helper.make_attribute(MARK, str(mark)))
        if all(entry.domain != node.domain for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(node.domain, 1))
        notices += (
            f"the model gives no shape for {name!r}, an output of {operator}, so it is taken to be "
            "that of the first input. If it isn't, declare it in the graph's value_info."
            for name, (_, shape) in zip(node.output, outputs, strict=True)
            if shape is None
        )
    _check_uses(model, functions)
    return replace(source, proto=model, notices=(*source.notices, *notices))


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return walk(node for body in (model.graph, *model.functions) for node in body.node)


def _operator(node: onnx.NodeProto) -> str:
    return f"{node.domain or 'ai.onnx'}.{node.op_type}"


def _declared(tensor: onnx.TypeProto.Tensor | None) -> tuple[str | None, list[int | None] | None]:
    if tensor is None or not tensor.elem_type:
        return None, None
    dims = [x.dim_value if x.dim_value > 0 else None for x in tensor.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return dtype, dims if tensor.HasField("shape") else None


def _check_uses(model: onnx.ModelProto, functions: Mapping[str, str]) -> None:
    for node in _nodes(model):
        if _operator(node) in functions and not mark_of(node):
            raise ModelError(
                f"layer {layer_name(node)!r} ({_operator(node)}) is inside a branch, a loop or a "
                "function, where --custom-op can't supply it. Move it to the main graph"
            )
    for operator in sorted(functions.keys() - map(_operator, model.graph.node)):
        others = sorted({_operator(node) for node in model.graph.node if node.domain})
        found = f"those outside ONNX's own domain are {listing(others)}" if others else ""
        raise UsageError(
            f"--custom-op names {operator}, but the model has no such operator; "
            f"{found or 'it has only standard ones'}"
        )

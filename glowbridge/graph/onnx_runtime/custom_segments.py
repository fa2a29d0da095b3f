"""Runs a model that has custom operators, as ONNX Runtime sessions between their functions."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from glowbridge.core.arrays import Array
from glowbridge.graph.custom_ops import DOMAIN, MARK, CustomCall, Mark, TensorType
from glowbridge.graph.onnx_runtime.custom_process import run_function
from glowbridge.graph.protos import copy_model, reads


class _Session(Protocol):
    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]: ...


def mark_of(node: onnx.NodeProto) -> Mark | None:
    return next((Mark.parse(x.s) for x in node.attribute if x.name == MARK), None)


def remove_mark(node: onnx.NodeProto) -> None:
    for index in reversed(range(len(node.attribute))):
        if node.attribute[index].name == MARK:
            del node.attribute[index]


class Segments:
    """Stands in for an `InferenceSession`.

    A segment is loaded when it first runs, since only then are the types of its inputs known.
    """

    def __init__(self, model: onnx.ModelProto, load: Callable[[onnx.ModelProto], _Session]) -> None:
        self._model, self._load = copy_model(model), load
        self._sessions: dict[int, _Session] = {}
        nodes = self._model.graph.node
        for node in nodes:
            mark = mark_of(node)
            if (
                mark
                and mark.has_reference
                and (node.domain, node.op_type) != (DOMAIN, mark.operator)
            ):
                remove_mark(node)
        self._segments = [[*run] for _, run in groupby(nodes, lambda n: bool(mark_of(n)))]
        self._weights = {tensor.name: tensor for tensor in self._model.graph.initializer}
        load(self._part([], {"x": np.zeros(1)}, ["x"]))  # This refuses versions that are too new.

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Array]) -> list[Array]:
        values = dict(feeds)
        for index, nodes in enumerate(self._segments):
            if mark_of(nodes[0]):
                for node in nodes:
                    values |= self._call(node, values)
                continue
            if index not in self._sessions:
                later = (node for segment in self._segments[index + 1 :] for node in segment)
                wanted = {*outputs, *(name for node in later for name in reads(node))}
                made = [name for node in nodes for name in node.output if name and name in wanted]
                if not made:
                    continue
                given = {x: values[x] for node in nodes for x in reads(node) if x in values}
                self._sessions[index] = self._load(self._part(nodes, given, made))
            values |= self._sessions[index].run(values)
        return [self._value(name, values) for name in outputs]

    def _value(self, name: str, values: Mapping[str, Array]) -> Array:
        if name in values:
            return values[name]
        return ir.serde.deserialize_tensor(self._weights[name]).numpy()

    def _call(self, node: onnx.NodeProto, values: Mapping[str, Array]) -> dict[str, Array]:
        inputs = [self._value(name, values) if name else None for name in node.input]
        types = [None if x is None else TensorType(x.dtype.name, x.shape) for x in inputs]
        attributes = {x.name: ir.serde.deserialize_attribute(x) for x in node.attribute}
        results = run_function(CustomCall.with_inputs(attributes, types), inputs)
        return {name: y for name, y in zip(node.output, results, strict=False) if name}

    def _part(
        self, nodes: Sequence[onnx.NodeProto], given: Mapping[str, Array], outputs: Sequence[str]
    ) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in given.items()
        ]
        read = {name for node in nodes for name in reads(node)} - given.keys()
        weights = [tensor for name, tensor in self._weights.items() if name in read]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_model(
            helper.make_graph(nodes, "segment", inputs, results, weights),
            ir_version=max(self._model.ir_version, 4),  # Before 4, weights have to be inputs too.
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )

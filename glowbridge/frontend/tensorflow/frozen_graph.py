"""Converts and runs a frozen TensorFlow GraphDef, in the worker process.

The graph is cut to the requested inputs and outputs before it is imported, so the rest of it may
hold operators that TensorFlow doesn't know.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tensorflow.python.framework import op_def_registry

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.graph.transforms.selection import NodeTensors, select
from glowbridge.options import ModelOptions

_NO_RESULTS = frozenset({"Assert", "Const", "NoOp", "Placeholder", "PlaceholderWithDefault"})
# These are stateful but harmless. The others hold variables or reach outside the process.
_SELF_CONTAINED = re.compile(r"Assert|Case|If|While|StatefulPartitionedCall|(TensorArray|Random).*")
_FILE_OPERATORS = frozenset({"ReadFile", "WriteFile", "MatchingFiles", "ImmutableConst"})


class FrozenGraph:
    """The selected part of a GraphDef, with a session that runs it."""

    results: tuple[str, ...] = ()  # Unlike `LiteModel`, it exposes no inner tensors.
    notices: tuple[str, ...] = ()

    def __init__(self, path: Path, options: ModelOptions) -> None:
        whole = tf.compat.v1.GraphDef.FromString(path.read_bytes())
        nodes = list(whole.node)
        tensors = _node_tensors(nodes, [*options.input_tensors, *options.output_tensors])
        placeholders = [f"{node.name}:0" for node in nodes if node.op == "Placeholder"]
        selection = select(tensors, placeholders, _final_results(nodes), options)
        self._inputs, self._outputs = selection.inputs, selection.outputs
        options = options.with_shape_named(self._inputs)
        self.dropped_inputs = frozenset(placeholders).difference(self._inputs)

        self._graph = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)
        kept = [nodes[index] for index in selection.nodes]
        self._graph.node.extend(node for node in kept if node.op != "Placeholder")
        self._graph.node.extend(_placeholder(whole, name, options) for name in self._inputs)
        _detach(self._graph)
        _refuse_state(self._graph, path)
        self._session = tf.compat.v1.Session(graph=_imported(self._graph))

    def convert(self, opset: int) -> onnx.ModelProto:
        proto: onnx.ModelProto = tf2onnx.convert.from_graph_def(
            self._graph, input_names=self._inputs, output_names=self._outputs, opset=opset
        )[0]
        return proto

    def run(self, inputs: Arrays) -> dict[str, Array]:
        results = self._session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        return {name: np.asarray(item) for name, item in zip(self._outputs, results, strict=True)}


def _tensor(operand: str) -> str:
    return operand if ":" in operand else f"{operand}:0"


def _node_tensors(nodes: Sequence[Any], wanted: Iterable[str]) -> list[NodeTensors]:
    """Lists each node's input and output tensors, for `select`.

    A NodeDef doesn't list its outputs, so they are taken to be its first and any that are read.
    """
    reads = [[_tensor(name) for name in node.input if name[0] != "^"] for node in nodes]
    results = defaultdict(set)
    for tensor in (*map(_tensor, wanted), *(name for names in reads for name in names)):
        results[tensor.rpartition(":")[0]].add(tensor)
    return [
        NodeTensors(names, sorted({f"{node.name}:0", *results[node.name]}))
        for node, names in zip(nodes, reads, strict=True)
    ]


def _final_results(nodes: Sequence[Any]) -> list[str]:
    """The default outputs: the first result of each node that nothing reads."""
    read = {name.lstrip("^").partition(":")[0] for node in nodes for name in node.input}
    return [f"{n.name}:0" for n in nodes if n.name not in read and n.op not in _NO_RESULTS]


def _imported(definition: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    return graph


def _placeholder(whole: Any, tensor: str, options: ModelOptions) -> Any:
    """Makes a Placeholder to replace `tensor`, with its inferred or given type and shape."""
    name, _, position = tensor.rpartition(":")
    if position != "0":
        raise UsageError(
            f"--input-tensor {tensor!r} is not the first result of its operation, and only that "
            "can become an input. Name a tensor before or after it"
        )
    given = options.shapes.get(tensor)
    try:
        before = tf.compat.v1.graph_util.extract_sub_graph(whole, [name])
        inferred = _imported(before).get_tensor_by_name(tensor)
        dtype, shape = inferred.dtype, inferred.shape
    except (tf.errors.NotFoundError, ValueError) as error:
        if given is None:
            raise UsageError(
                f"TensorFlow can't infer the type and shape of {tensor!r}. Add "
                f"--shape {shlex.quote(f'{tensor}=NxN:float32')}, with its own sizes and type"
            ) from error
        dtype, shape = tf.as_dtype(given.dtype or "float32"), tf.TensorShape(None)
    if given and shape.is_compatible_with(given.dims):  # tf2onnx needs ranks, and some sizes.
        shape = [None if isinstance(size, str) else size for size in given.written]
    with tf.Graph().as_default():
        return tf.compat.v1.placeholder(dtype, shape, name).op.node_def


def _detach(graph: Any) -> None:
    """Drops references to the training machine's devices, and to nodes that were cut away."""
    names = {node.name for node in graph.node}
    for node in graph.node:
        node.device = ""
        node.attr.pop("_class", None)
        node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in names]


def _refuse_state(graph: Any, path: Path) -> None:
    """Raises if a node uses variables or files."""
    inner = (node for function in graph.library.function for node in function.node_def)
    for node in (*graph.node, *inner):
        is_stateful = getattr(op_def_registry.get(node.op), "is_stateful", False)
        if node.op in _FILE_OPERATORS or (is_stateful and not _SELF_CONTAINED.fullmatch(node.op)):
            raise ModelError(
                f"layer {node.name!r} ({node.op}) of {path} depends on something outside the "
                "graph. Freeze the graph's variables into constants, or drop that layer with "
                "--input-tensor or --output-tensor"
            )

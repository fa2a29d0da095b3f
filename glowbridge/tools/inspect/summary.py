"""Builds the report of `inspect`: a model's tensors, states, operators, size and blockers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import onnx
import onnx_ir as ir
from pydantic import BaseModel

from glowbridge.bundle.compiled import FloatLayer
from glowbridge.bundle.loader.streams import hidden_tensors, stream_interface
from glowbridge.bundle.manifest import IF_GIVEN, Manifest, Memory, StreamInterface
from glowbridge.bundle.plan import Alternative, Sharing
from glowbridge.bundle.variable_time import VariableTime
from glowbridge.core.errors import Blocker
from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import Network, is_open, shape_of
from glowbridge.graph.protos import walk
from glowbridge.graph.quantization import QuantizationParameters, io_quantization
from glowbridge.graph.source import Source
from glowbridge.graph.values import name_of, written_dims
from glowbridge.normalize import Analysis
from glowbridge.pipeline.cut_advice import suggest_cut
from glowbridge.quantize import fuse_qdq

_NOT_WEIGHTS = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)  # These hold shapes, indices, masks.


class TensorInfo(BaseModel):
    """An input or output. Its type and shape are None if they are unknown."""

    name: str
    dtype: str | None
    shape: list[int | str] | None  # A dynamic dimension is given as its name, or as "?".
    scale: Annotated[float | None, IF_GIVEN] = None
    zero_point: Annotated[int | None, IF_GIVEN] = None


class LengthInfo(BaseModel):
    """A run-time length, from `low` to `high` inclusive."""

    name: str
    low: int
    high: int


class StateInfo(BaseModel):
    input: str
    output: str


class BuildInfo(BaseModel):
    backend: str
    target: str
    optimize: str
    memory: Memory
    sharing: Annotated[Sharing | None, IF_GIVEN] = None  # It is set under `--threads`.
    variable_time: tuple[VariableTime, ...] = ()
    alternatives: tuple[Alternative, ...] = ()  # The plans that trade instructions for RAM.


class Inspection(BaseModel):
    """The report of `inspect`, which `--json` prints as it is."""

    name: str
    kind: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    lengths: list[LengthInfo]
    states: list[StateInfo]
    stream: Annotated[StreamInterface | None, IF_GIVEN] = None
    operators: dict[str, int]  # Counts in the model as given, the most frequent first.
    parameters: int
    multiply_adds: int | None  # For one call, at the longest. None unless every shape is known.
    float_layers: list[FloatLayer]  # A quantized model's layers that run in float.
    notices: list[str]
    blockers: list[Blocker]
    bundle: BuildInfo | None = None

    def of_bundle(self, manifest: Manifest) -> "Inspection":
        """Return this report with the tensors and build details of the model's bundle."""
        facts = manifest.model_dump()
        facts["sharing"] = manifest.plan.sharing(manifest.threads) if manifest.threads else None
        facts["alternatives"] = manifest.plan.alternatives
        own = {key: facts[key] for key in ("name", "states", "float_layers", "notices")}
        for key, tensors in (("inputs", manifest.inputs), ("outputs", manifest.outputs)):
            own[key] = [
                tensor.model_dump() | {"shape": tensor.shape if manifest.stream else tensor.dims}
                for tensor in tensors
            ]
        return Inspection(**{**dict(self), **own, "kind": facts["source"]["kind"], "bundle": facts})


def describe(source: Source, analysis: Analysis, blockers: Sequence[Blocker]) -> Inspection:
    """Summarize a model, whether or not it could be normalized."""
    proto, network = source.proto, analysis.network
    nodes = [*walk([*proto.graph.node, *(node for f in proto.functions for node in f.node)])]
    operators = Counter(".".join(filter(None, (node.domain, node.op_type))) for node in nodes)
    advice = suggest_cut(source, analysis.options, blockers)
    found = Inspection(
        name=source.name,
        kind=source.kind,
        inputs=describe_tensors(network.model.graph, analysis.inputs),
        outputs=describe_tensors(network.model.graph, analysis.outputs),
        lengths=[] if analysis.blockers else describe_lengths(network),
        states=[StateInfo(input=state.input, output=state.output) for state in network.states],
        operators=dict(operators.most_common()),
        parameters=_count_parameters(proto.graph, nodes),
        multiply_adds=None
        if analysis.blockers
        else sum(int(multiply_adds(node)) for node in network.model.graph),
        float_layers=[] if blockers else [*fuse_qdq(network).float_layers],
        notices=[*source.notices, *analysis.notices, *filter(None, [advice])],
        blockers=[*blockers],
    )
    return _as_stream(found, network) if network.stream else found


def _as_stream(found: Inspection, network: Network) -> Inspection:
    """Show a step network as its bundle does: only the model's tensors, at the largest block."""
    graph, hidden = network.model.graph, hidden_tensors(network)
    shapes = {x.name: [*map(int, shape_of(x))] for x in (*graph.inputs, *graph.outputs)}
    inputs, outputs = (
        [x.model_copy(update={"shape": shapes[x.name]}) for x in tensors if x.name not in hidden]
        for tensors in (found.inputs, found.outputs)
    )
    update = {"inputs": inputs, "outputs": outputs, "states": [], "lengths": []}
    return found.model_copy(update={**update, "stream": stream_interface(network)})


def describe_tensors(graph: ir.Graph, ends: Sequence[ir.Value]) -> list[TensorInfo]:
    """Describe inputs or outputs of the graph, with their quantization parameters."""
    scalings = io_quantization(graph)
    return [_tensor_info(value, scalings.get(name_of(value))) for value in ends]


def describe_lengths(network: Network) -> list[LengthInfo]:
    """Describe the lengths that the caller sets, and then those that the model computes."""
    values = (value for node in network.model.graph for value in node.outputs if is_open(value))
    lengths = dict.fromkeys((*network.lengths, *lengths_in(n for v in values for n in shape_of(v))))
    return [LengthInfo(name=n.name, low=n.low, high=n.high) for n in lengths]


def _tensor_info(value: ir.Value, scaling: QuantizationParameters | None) -> TensorInfo:
    is_typed = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    return TensorInfo(
        name=name_of(value),
        dtype=value.dtype.numpy().name if is_typed and value.dtype else None,
        shape=None if value.shape is None else written_dims(value.shape),
        **(scaling.as_dict() if scaling else {}),
    )


def _count_parameters(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> int:
    tensors = [*graph.initializer]
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        tensors += [*attribute.g.initializer, attribute.t]
    return sum(math.prod(t.dims) for t in tensors if t.dims and t.data_type not in _NOT_WEIGHTS)

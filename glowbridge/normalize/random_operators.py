"""Replaces random operators with a hash of a new `seed` input, built from standard operators.

The normalized graph is then deterministic. `graph/noise.py` describes the generator.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.editor import add_output, insert_after, new_node, redirect
from glowbridge.graph.network import State, shape_of
from glowbridge.graph.noise import INCREMENT, PRECISION, ROUNDS, STEP_FACTOR, Draw, Noise
from glowbridge.graph.schemas import Refusal, infer_outputs
from glowbridge.graph.subgraphs import subgraphs
from glowbridge.graph.values import constant, integers, name_of, required
from glowbridge.normalize.context import PassContext

SEEDED_OPERATORS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}
)
_NOISE = "noise"  # This key in the flat graph's `meta` holds its `Noise`.
_FLOAT, _INT64, _UINT64 = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.UINT64


class NoiseBuilder:
    """Builds the random layers of one model while it is flattened."""

    def __init__(self, builder: Builder, original: ir.Graph) -> None:
        self._builder = builder
        self._streams = {name: number for number, name in enumerate(_random_outputs(original))}
        taken = (value.name for value in (*original.inputs, *original.outputs))
        self._seed = ir.val(_unique("seed", taken), _INT64, ir.Shape([]))
        self._draws: dict[str, Draw] = {}

    def build(self, node: ir.Node, output: str) -> ir.Value:
        """Returns the result of a random layer, whose output is called `output` in the model."""
        if output not in self._streams:
            raise Refusal(
                "it draws random numbers inside a loop or a function",
                "Draw them outside it, and pass them in",
            )
        op, get = self._builder.op, node.attributes.get_float
        dtype = infer_outputs(node)[0].tensor_type.elem_type
        own_seed = get("seed")
        # Layers with equal seeds of their own give equal values, as in ONNX Runtime.
        stream = self._streams[output] if own_seed is None else _stream_of(own_seed)
        like = node.inputs[0] if node.inputs else None
        sizes = op("Shape", like) if like else integers(node.attributes.get_ints("shape", ()))
        bits = self._bits(stream, sizes)
        self._draws[output] = Draw(stream, shape_of(bits), dtype)
        values = self._fraction(op("BitShift", bits, _word(64 - PRECISION), direction="RIGHT"))
        if node.op_type == "Bernoulli":
            return op("Cast", op("Less", values, op("Cast", required(like), to=_FLOAT)), to=dtype)
        if node.op_type.startswith("RandomNormal"):
            values, start, scale = self._normal(values, bits), get("mean", 0.0), get("scale", 1.0)
        else:
            start, scale = get("low", 0.0), get("high", 1.0) - get("low", 0.0)
        return op("Cast", op("Add", op("Mul", values, _float(scale)), _float(start)), to=dtype)

    def finish(self, graph: ir.Graph) -> None:
        """Adds the seed to the flat graph's inputs, if it has a random layer."""
        if self._draws:
            graph.inputs.append(self._seed)
            graph.meta[_NOISE] = Noise(name_of(self._seed), self._draws)

    def _bits(self, stream: int, sizes: ir.Value) -> ir.Value:
        op = self._builder.op
        state = self._split_mix(op("Cast", self._seed, to=_UINT64), _word(0))
        state = self._split_mix(state, _word(stream))
        zero, one = constant(0, np.int64), constant(1, np.int64)
        for axis in range(shape_of(sizes)[0]):
            indices = op("Range", zero, op("Gather", sizes, constant(axis, np.int64)), one)
            state = op("Unsqueeze", state, integers([axis]))
            state = self._split_mix(state, op("Cast", indices, to=_UINT64))
        return state

    def _split_mix(self, state: ir.Value, index: ir.Value) -> ir.Value:
        op = self._builder.op
        bits = op("Add", state, op("Mul", op("Add", index, _word(1)), _word(INCREMENT)))
        for shift, factor in ROUNDS:
            bits = op("BitwiseXor", bits, op("BitShift", bits, _word(shift), direction="RIGHT"))
            bits = bits if factor == 1 else op("Mul", bits, _word(factor))
        return bits

    def _fraction(self, bits: ir.Value) -> ir.Value:
        op = self._builder.op
        return op("Mul", op("Cast", bits, to=_FLOAT), _float(2.0**-PRECISION))

    def _normal(self, uniform: ir.Value, bits: ir.Value) -> ir.Value:
        op = self._builder.op
        turns = self._fraction(op("BitwiseAnd", bits, _word(2**PRECISION - 1)))
        radius = op("Sqrt", op("Mul", op("Log", op("Sub", _float(1), uniform)), _float(-2)))
        return op("Mul", radius, op("Cos", op("Mul", turns, _float(math.tau))))


def seed_noise(ctx: PassContext) -> None:
    """Records the seed. A stateful network also counts its steps, so that its noise goes on."""
    graph = ctx.graph
    if (noise := graph.meta.get(_NOISE)) is None:
        return
    seed = next(value for value in graph.inputs if value.name == noise.seed)
    if not seed.uses():
        graph.inputs.remove(seed)
        return
    ctx.noise = noise
    if not ctx.states:
        return
    names = [value.name for value in (*graph.inputs, *graph.outputs)]
    name, next_name = _unique("seed_step", names), _unique("seed_step_next", names)
    step = ir.val(name, _INT64, ir.Shape([]))
    graph.inputs.append(step)
    offset = new_node("Mul", [step, constant(STEP_FACTOR, np.int64)], f"{name}/Mul", (), _INT64)
    moved = new_node("Add", [seed, *offset.outputs], f"{name}/Add", (), _INT64)
    counted = new_node("Add", [step, constant(1, np.int64)], next_name, (), _INT64)
    redirect(seed, moved.outputs[0], skip=[moved])
    insert_after(step, [offset, moved, counted])
    add_output(graph, next_name, counted.outputs[0])
    ctx.states.append(State(name, next_name, np.zeros((), np.int64), next(iter(noise.draws))))
    ctx.noise = replace(noise, step=(name, next_name))
    # One long run would draw other numbers than several steps do.
    ctx.stream_axes, ctx.allows_short_steps = {}, False


def _random_outputs(graph: ir.Graph) -> Iterator[str]:
    """Names the outputs of the random layers that run at most once in a call, in order."""
    for node in graph:
        if node.op_type in SEEDED_OPERATORS and node.outputs:
            yield name_of(node.outputs[0])
        for branch in subgraphs(node) if node.op_type == "If" else ():
            yield from _random_outputs(branch)


def _stream_of(own_seed: float) -> int:
    """Returns a stream that no layer gets from its position."""
    return 2**32 + int(np.float32(own_seed).view(np.uint32))


def _unique(name: str, taken: Iterable[str | None]) -> str:
    used = set(taken)
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used)


def _word(number: int) -> ir.Value:
    return constant(number, np.uint64)


def _float(number: float) -> ir.Value:
    return constant(number, np.float32)

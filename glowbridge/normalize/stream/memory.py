"""Rewrites the layers that remember the whole past in a state: recurrent ones and running sums."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.quantization import quantization_at
from glowbridge.graph.recurrence import Recurrence, initial_state, state_parts
from glowbridge.graph.values import (
    Operands,
    constant,
    dtype_of,
    integers,
    name_of,
    operand,
    required,
)
from glowbridge.normalize.stream.copies import copy_node
from glowbridge.normalize.stream.past import Signal, editing
from glowbridge.normalize.stream.replay import ReplayBuilder
from glowbridge.normalize.stream.steps import StepBuilder

_SEQUENCE_LENGTHS = 4  # the index of this input of a recurrent layer


def running_sum(node: ir.Node, signal: Signal, early: list[ir.Value]) -> ir.Value:
    """The sum so far goes in front of the block, so the additions keep the original's order."""
    build, axis = signal.build, signal.time.axis
    signal.fill = 0
    with editing(signal):
        signal.mask(start=True, end=False)
    shape = [1 if at == axis else size for at, size in enumerate(shape_of(signal.value))]
    zeros = constant(np.zeros(shape, dtype_of(signal.value)))
    total, before = _new_state(signal, "stream_sum", early[0] if early else zeros)
    terms = build.concat([before, signal.value], axis)
    [sums] = copy_node(build, node, [terms, node.inputs[1]], exclusive=None)
    if isinstance(build, ReplayBuilder):
        build.keep_positions(sums, axis, 1)
    build.carry(total, build.crop(sums, axis, -1))
    return build.crop(sums, axis, 1)


def recurrent(node: ir.Node, signal: Signal, early: list[ir.Value]) -> ir.Value:
    """Returns the layer's output for one step. `early` are its states after any early positions.

    If its input is late, the state must not see the positions before the signal's start. So the
    block is shifted to begin there, and the layer runs only on what is left of it.
    """
    build, x, axis, layer = signal.build, signal.value, signal.time.axis, Recurrence.of(node)
    batch, hidden = shape_of(x)[1 - axis], shape_of(layer.state_weights)[-1]
    zeros = np.zeros((batch, 1, hidden) if layer.batch_first else (1, batch, hidden), dtype_of(x))
    operands, states = operands_for(node, x), []
    scales = _state_scales(node)
    if early:
        build.float_layers[name_of(node)] = "it runs on padding before the signal's start"
    for number, (part, (index, _)) in enumerate(state_parts(node).items()):
        initial = early[number] if early else operands[index] or constant(zeros)
        if scales:
            initial = _stored(build, initial, scales[number])
        state, operands[index] = _new_state(signal, f"stream_{part}", initial)
        states.append(state)
    if signal.delay <= 0:
        y, *finals = _run(build, node, operands)
    else:
        y, finals = _from_signal_start(node, signal, operands, build.int32(build.size(x, axis)))
    if isinstance(build, ReplayBuilder):
        stop = build.before_step(build.period(signal.time))
        for earlier in _from_signal_start(node, signal, operands, stop)[1]:
            build.keep(earlier)
    for state, final in zip(states, finals, strict=True):
        build.carry(state, final)
    return build.op("DequantizeLinear", y, *scales[0]) if scales else y


def _state_scales(node: ir.Node) -> list[Operands]:
    """Returns the scale and zero point of each state, if the layer keeps its states in 16 bits."""
    sources = [start and start.producer() for start in initial_state(node)]
    found = [x for x in sources if x and x.op_type == "DequantizeLinear" and quantization_at(x, 1)]
    scales = [[*x.inputs[1:]] for x in found if required(x.inputs[0]).dtype == ir.DataType.INT16]
    is_rounded = all(reader.op_type == "QuantizeLinear" for reader in node.successors())
    return scales if len(scales) == len(sources) and is_rounded else []


def _stored(build: StepBuilder, real: ir.Value, scale: Operands) -> ir.Value:
    source = real.producer()
    if source and source.op_type == "DequantizeLinear" and [*source.inputs[1:]] == scale:
        return required(source.inputs[0])
    return build.op("QuantizeLinear", real, *scale)


def _run(build: StepBuilder, node: ir.Node, operands: Operands) -> list[ir.Value]:
    """Like `copy_recurrent`, but 16-bit states and results are the stored integers."""
    if not (scales := _state_scales(node)):
        return copy_recurrent(build, node, operands)
    real = [*operands]
    for (index, _), scale in zip(state_parts(node).values(), scales, strict=True):
        real[index] = build.op("DequantizeLinear", operands[index], *scale)
    results = zip(copy_recurrent(build, node, real), [scales[0], *scales], strict=True)
    return [build.op("QuantizeLinear", result, *scale) for result, scale in results]


def operands_for(node: ir.Node, x: ir.Value) -> Operands:
    """Returns a recurrent layer's operands for an input of another length."""
    count = 8 if node.op_type == "LSTM" else 6
    return [x, *(None if at == _SEQUENCE_LENGTHS else operand(node, at) for at in range(1, count))]


def copy_recurrent(build: StepBuilder, node: ir.Node, operands: Operands) -> list[ir.Value]:
    """Returns the layer's output, and then its final states."""
    return copy_node(build, node, operands, 1 + len(state_parts(node)))


def _new_state(signal: Signal, name: str, initial: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns a state that starts from `initial`, and the value that this step starts from."""
    build, is_replayed = signal.build, bool(signal.build.replayed)
    initial = build.replayed.popleft() if is_replayed else initial
    reset = constant_of(initial)
    if reset is not None:
        state = build.new_state(name, reset)
        return state, state
    state = build.new_state(name, np.zeros(shape_of(initial), dtype_of(initial)))
    if is_replayed or signal.delay < 0:
        return state, build.op("Where", build.is_starting, build.for_start(initial), state)
    is_new = build.with_number("GreaterOrEqual", build.start(signal.time, signal.delay), 0)
    return state, build.op("Where", is_new, initial, state)


def _from_signal_start(
    node: ir.Node, signal: Signal, operands: Operands, stop: ir.Value
) -> tuple[ir.Value, list[ir.Value]]:
    """Runs the layer from the signal's start up to the index `stop` of the block."""
    build, x, axis = signal.build, signal.value, signal.time.axis
    indices, size = build.indices(build.size(x, axis)), build.int32(build.size(x, axis))
    early = build.with_number("Max", build.start(signal.time, signal.delay), 0)
    shifted = build.op("Min", build.op("Add", indices, early), build.with_number("Sub", size, 1))
    count = build.with_number("Max", build.op("Sub", stop, early), 1)
    operands = [build.op("Gather", x, shifted, axis=axis), *operands[1:]]
    operands[_SEQUENCE_LENGTHS] = build.op("Expand", count, integers([shape_of(x)[1 - axis]]))
    y, *finals = _run(build, node, operands)
    back = build.with_number("Max", build.op("Sub", indices, early), 0)
    has_started = build.op("Less", early, stop)
    before = (operands[index] for index, _ in state_parts(node).values())
    finals = [build.op("Where", has_started, *pair) for pair in zip(finals, before, strict=True)]
    return build.op("Gather", y, back, axis=axis), finals

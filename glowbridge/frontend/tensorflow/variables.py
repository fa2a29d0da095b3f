"""Turns a TensorFlow Lite model's variables into state: an input, and an output for its next value.

The format has two kinds. A resource variable is read and assigned by operators of its own, and gets
its first value in the subgraph that CALL_ONCE runs. A variable tensor is an operand that an LSTM or
an SVDF updates in place, and starts at zero.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError
from glowbridge.frontend.tensorflow import flatbuffer
from glowbridge.frontend.tensorflow.interpreter import Interpreter
from glowbridge.frontend.tensorflow.tensor_names import unused_name
from glowbridge.graph.network import State

_READ, _ASSIGN = "READ_VARIABLE", "ASSIGN_VARIABLE"
_VARIABLE_OPERATORS = {"CALL_ONCE", "VAR_HANDLE", _READ, _ASSIGN}
_Variable = tuple[bytes, bytes]  # its container and its name


def expose_variables(model: Any) -> list[State]:
    """Adds an input and a tensor for each state. A variable that never changes becomes a constant.

    The caller makes outputs of those that it needs.
    """
    initial = _initial_values(model)
    main, *others = model.subgraphs
    assigned = {key for _, key in _accesses(model, main, _ASSIGN)}
    for graph in model.subgraphs:
        for read, key in _accesses(model, graph, _READ):
            result = graph.tensors[read.outputs[0]]
            if key not in initial:
                raise _refusal(result, "reads a variable that has no initial value in the file")
            if key not in assigned:
                flatbuffer.set_constant(model, result, initial[key])
            elif graph is not main:
                raise _refusal(result, "reads a changing variable inside a loop or a branch")
    for graph in others:
        for assign, _ in _accesses(model, graph, _ASSIGN):
            value = graph.tensors[assign.inputs[1]]
            raise _refusal(value, "is assigned to a variable inside a loop or a branch")
    states = [
        state
        for key, value in initial.items()
        if key in assigned and (state := _expose_resource(model, key, value))
    ]
    for graph in model.subgraphs:
        graph.operators = _without_variables(model, graph)
    return states + _expose_variable_tensors(model)


def _refusal(tensor: Any, cause: str) -> ModelError:
    return ModelError(
        f"layer {tensor.name.decode()!r} {cause}, which is not supported. Convert the model with "
        "its weights as constants, and any state as inputs and outputs"
    )


def _accesses(model: Any, graph: Any, *kinds: str) -> Iterator[tuple[Any, _Variable]]:
    """Yields the operators of these kinds in the order in which they run, with their variables."""
    handles = {}
    for operator in graph.operators:
        kind, options = flatbuffer.operator_name(model, operator), operator.builtinOptions
        if kind == "VAR_HANDLE":
            handles[operator.outputs[0]] = options.container or b"", options.sharedName or b""
        elif kind in kinds:
            if operator.inputs[0] not in handles:
                handle = graph.tensors[operator.inputs[0]]
                raise _refusal(handle, "passes a variable into or out of a loop or a branch")
            yield operator, handles[operator.inputs[0]]


def _without_variables(model: Any, graph: Any) -> list[Any]:
    return [
        operator
        for operator in graph.operators
        if flatbuffer.operator_name(model, operator) not in _VARIABLE_OPERATORS
    ]


def _initial_values(model: Any) -> dict[_Variable, Array]:
    """Runs the initializing subgraphs, and leaves them empty."""
    graphs = [
        model.subgraphs[operator.builtinOptions.initSubgraphIndex]
        for operator in model.subgraphs[0].operators
        if flatbuffer.operator_name(model, operator) == "CALL_ONCE"
    ]
    values = {}
    for graph in graphs:
        indices = {key: assign.inputs[1] for assign, key in _accesses(model, graph, _ASSIGN)}
        operators, outputs = _without_variables(model, graph), [*set(indices.values())]
        computed = {}
        if operators:
            alone = flatbuffer.with_main_graph(model, graph, operators=operators, outputs=outputs)
            computed = Interpreter(alone).run({})
        for key, index in indices.items():
            tensor = graph.tensors[index]
            value = computed.get(tensor.name.decode(), flatbuffer.constant_of(model, tensor))
            if value is not None:
                values[key] = value
        graph.operators, graph.tensors = [], []
    return values


def _expose_resource(model: Any, variable: _Variable, initial: Array) -> State | None:
    """Replaces each read by a copy of the variable's value at that point."""
    graph = model.subgraphs[0]
    accesses = [op for op, key in _accesses(model, graph, _READ, _ASSIGN) if key == variable]
    name, before, current = variable[1].decode(errors="replace") or "state", None, None
    for operator in accesses:
        if not operator.outputs:
            current = operator.inputs[1]
            continue
        if current is None:
            like = graph.tensors[operator.outputs[0]]
            before = current = flatbuffer.add_tensor(graph, like, unused_name(model, name))
            graph.tensors[before].shape = list(initial.shape)
            graph.tensors[before].shapeSignature = None
        copy = _copy(model, current, operator.outputs[0])
        graph.operators[graph.operators.index(operator)] = copy
    if before is None or current is None:  # Each call assigns it before any read.
        return None
    if graph.tensors[current].shape != list(initial.shape):
        raise _refusal(graph.tensors[current], "changes the shape of a variable")
    after = flatbuffer.add_tensor(graph, graph.tensors[before], unused_name(model, f"{name}_out"))
    graph.operators.append(_copy(model, current, after))
    graph.inputs.append(before)
    return State(graph.tensors[before].name.decode(), graph.tensors[after].name.decode(), initial)


def _copy(model: Any, source: int, result: int) -> Any:
    """Makes a RESHAPE that changes nothing, since the format has no identity operator."""
    graph = model.subgraphs[0]
    name = unused_name(model, f"{graph.tensors[result].name.decode()}/shape")
    shape = flatbuffer.add_tensor(graph, schema.TensorT(), name)
    flatbuffer.set_constant(
        model, graph.tensors[shape], np.array(graph.tensors[source].shape, "i4")
    )
    return flatbuffer.new_operator(model, "RESHAPE", [source, shape], [result])


def _expose_variable_tensors(model: Any) -> list[State]:
    """Gives an operator one more output for each operand that it updates in place."""
    states: list[State] = []
    for graph in model.subgraphs:
        for operator in graph.operators:
            for index in flatbuffer.variable_inputs(graph, operator):
                if graph is not model.subgraphs[0] or index in graph.inputs:
                    cause = "keeps state that is shared, or is inside a loop or a branch"
                    raise _refusal(graph.tensors[operator.outputs[0]], cause)
                tensor = graph.tensors[index]
                tensor.buffer, tensor.shapeSignature = 0, None
                name = unused_name(model, f"{tensor.name.decode()}_out")
                graph.inputs.append(index)
                operator.outputs.append(flatbuffer.add_tensor(graph, tensor, name))
                reset = flatbuffer.zeros_like(tensor)
                states.append(State(tensor.name.decode(), name.decode(), reset))
    return states

"""Rules for the TensorFlow Lite operators that keep state in variable tensors.

`variables.py` has made each of those an input, and its next value an extra result of the layer.
"""

from glowbridge.frontend.tensorflow import flatbuffer
from glowbridge.frontend.tensorflow.operators.registry import Layer, rule, unsupported
from glowbridge.graph.schemas import Refusal

# The positions of an LSTM's operands. Each gate has its input weights, recurrent weights and bias.
_GATES = {"input": (1, 5, 12), "forget": (2, 6, 13), "cell": (3, 7, 14), "output": (4, 8, 15)}
_PEEPHOLES = {"input": 9, "forget": 10, "output": 11}
_PROJECTION, _PROJECTION_BIAS, _HIDDEN, _CELL, _LAYER_NORM = 16, 17, 18, 19, 21


def _refuse_integers(layer: Layer) -> None:
    if flatbuffer.is_quantized(layer.results[0]):
        raise Refusal(
            "its fixed-point form is not supported",
            "Convert the model in float, or with dynamic range quantization",
        )


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(layer: Layer) -> list[str]:
    """This becomes a Scan, since ONNX's LSTM can't clip its cell as converted Keras layers do."""
    options, op, inputs = layer.options, layer.op, layer.inputs
    _refuse_integers(layer)
    if _LAYER_NORM in inputs:
        raise unsupported("layer normalization")
    if options.diagonalRecurrentTensors:
        raise unsupported("diagonal recurrent weights")
    gates = {name: places for name, places in _GATES.items() if places[0] in inputs}
    weights, recurrent_weights, biases = (
        op("Concat", *(inputs[place] for place in places), axis=0)
        for places in zip(*gates.values(), strict=True)
    )
    size = layer.operands[_GATES["cell"][0]].shape[0]
    width = layer.results[0].shape[-1]

    def clipped(x: str, limit: float) -> str:
        return layer.clip(x, -limit, limit) if limit > 0 else x

    def step(hidden: str, cell: str, projected: str) -> list[str]:
        sums = op("Add", projected, layer.linear(hidden, recurrent_weights))

        def gate(name: str, seen: str) -> str:
            start = [*gates].index(name) * size
            x = op("Slice", sums, *(layer.integers([n]) for n in (start, start + size, 1)))
            if _PEEPHOLES.get(name) in inputs:
                x = op("Add", x, op("Mul", seen, inputs[_PEEPHOLES[name]]))
            return layer.activate(x) if name == "cell" else op("Sigmoid", x)

        forget = gate("forget", cell)
        admit = gate("input", cell) if "input" in gates else op("Sub", layer.constant(1), forget)
        cell = op("Add", op("Mul", forget, cell), op("Mul", admit, gate("cell", cell)))
        cell = clipped(cell, options.cellClip)
        hidden = op("Mul", gate("output", cell), layer.activate(cell))
        if _PROJECTION in inputs:
            hidden = layer.linear(hidden, inputs[_PROJECTION], inputs.get(_PROJECTION_BIAS))
            hidden = clipped(hidden, options.projClip)
        return [hidden, cell, hidden]

    def time_major(x: str) -> str:
        return x if options.timeMajor else op("Transpose", x, perm=[1, 0, 2])

    state = layer.reshape(inputs[_HIDDEN], -1, width), layer.reshape(inputs[_CELL], -1, size)
    projections = layer.linear(time_major(inputs[0]), weights, biases)
    hidden, cell, sequence = layer.scan(step, state, projections)
    return [
        time_major(sequence),
        layer.reshape(hidden, *layer.operands[_HIDDEN].shape),
        layer.reshape(cell, *layer.operands[_CELL].shape),
    ]


@rule("SVDF")
def _svdf(layer: Layer) -> list[str]:
    """Each filter projects the input to one number, and weighs the latest of those over time."""
    _refuse_integers(layer)
    op, inputs = layer.op, layer.inputs
    filters, memory = layer.operands[2].shape
    latest = layer.linear(inputs[0], inputs[1])
    earlier = layer.reshape(inputs[4], -1, filters, memory)
    earlier = op("Slice", earlier, *(layer.integers([x]) for x in (1, memory, 2)))
    history = op("Concat", earlier, layer.reshape(latest, -1, filters, 1), axis=2)
    rank = layer.options.rank
    terms = layer.reshape(op("Mul", history, inputs[2]), -1, filters // rank, rank * memory)
    y = op("ReduceSum", terms, layer.integers([2]), keepdims=0)
    y = layer.activate(op("Add", y, inputs[3]) if 3 in inputs else y)
    return [y, layer.reshape(history, -1, filters * memory)]

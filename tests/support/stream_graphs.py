"""Seeded random graphs that are local in time, and a runner for step networks in ONNX Runtime."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from glowbridge.core.progress import silent
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.graph.serialization import to_onnx
from glowbridge.graph.transforms.histories import expand_histories
from glowbridge.options import parse_model_options
from glowbridge.pipeline.model_loader import load_and_normalize

END = 2**31 - 1
CHANNELS = 4


def step_network(model, **options):
    return load_and_normalize(model, None, parse_model_options(**options), silent).network


class Stepper:
    """Runs a step network as a bundle's loader does."""

    def __init__(self, network):
        self.stream, self.network = network.stream, expand_histories(network)
        self.session = Session(to_onnx(self.network))
        self.state = {state.input: state.reset for state in self.network.states}

    def step(self, inputs, ended=0):
        flag = {self.stream.ended: np.array([ended], np.int32)}
        outputs = self.session.run({**inputs, **self.state, **flag})
        self.state = {state.input: outputs[state.output] for state in self.network.states}
        return outputs

    def blocks(self, inputs, random):
        """Yields the end of each block of a random length, and the step's outputs."""
        stream, start = self.stream, 0
        sizes = {name: inputs[name].shape[axis] for name, axis in stream.inputs.items()}
        length = next(iter(sizes.values()))
        while start < length:
            size = stream.multiple * random.integers(1, stream.block // stream.multiple + 1)
            end = min(start + size, length)
            self.last = inputs | {
                name: inputs[name].take(range(start * n // length, end * n // length), axis)
                for (name, axis), n in zip(stream.inputs.items(), sizes.values(), strict=True)
            }
            yield end, self.step(self.last)
            start = end

    def signal(self, inputs, random):
        """The outputs for a whole signal, flushed and without their delay."""
        stream, steps = self.stream, [outputs for _, outputs in self.blocks(inputs, random)]

        def joined(name):
            return np.concatenate([step[name] for step in steps], stream.outputs[name].axis)

        ends = {k: joined(k).shape[x.axis] + x.tail for k, x in stream.outputs.items()}
        junk = self.last | {name: self.last[name] * np.nan for name in stream.inputs}
        while any(joined(k).shape[x.axis] < ends[k] for k, x in stream.outputs.items()):
            steps.append(self.step(junk, ended=1))
        return {
            k: joined(k).take(range(x.delay, ends[k]), x.axis) for k, x in stream.outputs.items()
        }


class RandomGraph:
    """Layers from `x`, of the shape (batch, CHANNELS, time), to `y`. Time is an open axis."""

    def __init__(self, seed, kinds=None, depth=4):
        self.random, self.nodes, self.weights = np.random.default_rng(seed), [], []
        self.batch, self.multiple, self.has_gain = self.pick(1, 1, 2), 1, False
        self.kinds = [self.pick(*kinds or LAYERS) for _ in range(self.between(1, depth))]
        x = "x"
        for kind in self.kinds:
            x = getattr(self, kind)(x)
        self.nodes.append(helper.make_node("Identity", [x], ["y"]))

    def model(self):
        shape = [self.batch, CHANNELS, "time"]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 3)
        gain = helper.make_tensor_value_info("gain", TensorProto.FLOAT, [CHANNELS, 1])
        graph = helper.make_graph(
            self.nodes, "random", [x, gain][: 1 + self.has_gain], [y], self.weights
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])

    def inputs(self, x):
        gain = np.linspace(0.5, -0.7, CHANNELS, dtype=np.float32)[:, None]
        return {"x": x, "gain": gain} if self.has_gain else {"x": x}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def stride(self, *choices):
        stride = self.pick(*choices) if self.multiple <= 4 else 1
        self.multiple *= stride
        return stride

    def noise(self, *shape):
        return self.random.normal(0, 0.4, shape).astype(np.float32)

    def op(self, operator, *operands, **attributes):
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.weights)}")
            if not isinstance(operand, str):
                self.weights.append(numpy_helper.from_array(np.asarray(operand), names[-1]))
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def _conv(self, x, taps, **attributes):
        group = self.pick(1, 1, 2, CHANNELS)
        weights = self.noise(CHANNELS, CHANNELS // group, *taps)
        return self.op("Conv", x, weights, self.noise(CHANNELS), group=group, **attributes)

    def conv(self, x):
        pads, strides = [self.between(0, 5), self.between(0, 5)], [self.stride(1, 1, 2, 3)]
        taps, dilations = [self.between(1, 4)], [self.between(1, 3)]
        return self._conv(x, taps, pads=pads, strides=strides, dilations=dilations)

    def same(self, x):
        mode, taps = self.pick("SAME_UPPER", "SAME_LOWER"), [self.between(2, 5)]
        return self._conv(x, taps, auto_pad=mode, strides=[self.stride(1, 2)])

    def causal(self, x):
        taps, dilation = self.between(2, 3), self.between(1, 4)
        reach = (taps - 1) * dilation
        if self.pick(False, True):
            return self._conv(x, [taps], dilations=[dilation], pads=[reach, 0])
        y = self._conv(x, [taps], dilations=[dilation], pads=[reach, reach])
        return self.op("Slice", y, [0], [-reach], [2])

    def padded_once(self, x):
        """The padding is still there at a layer with a state, or one that reads `gain`."""
        x = self.op("Pad", x, [0, 0, 6, 0, 0, 0], mode=self.pick("constant", "constant", "edge"))
        for _ in range(2):
            for _ in range(self.between(0, 2)):
                x = self.pick(self.recurrent, self.running_sum, self.conditioned, self.causal)(x)
            y = self.op("Tanh", self._conv(x, [2], dilations=[3]))
            x = self.op("Add", y, self.op("Slice", x, [3], [END], [2]))
        return x

    def conditioned(self, x):
        self.has_gain = True
        return self.op("Add", self.op("Mul", x, "gain"), "gain")

    def padded_in_front(self, x):
        """Any other layer runs on padding for the whole model."""
        x = self.op("Pad", x, [0, 0, self.between(4, 12), 0, 0, 0])
        return self.conditioned(x) if self.pick(False, True) else x

    def copied(self, x):
        """A convolution that would be causal, but for what its padding copies."""
        taps, stride = self.between(3, 5), self.stride(1, 1, 2)
        pads = [0, 0, taps - stride, 0, 0, 0]
        x = self.op("Pad", x, pads, mode=self.pick("reflect", "reflect", "edge"))
        return self._conv(x, [taps], strides=[stride])

    def dilated_copies(self, x):
        dilation = self.between(5, 9)
        pads = [0, 0, dilation, 0, 0, self.pick(0, dilation)]
        x = self.op("Pad", x, pads, mode=self.pick("reflect", "edge"))
        return self._conv(
            x, [2 + bool(pads[-1])], dilations=[dilation], strides=[self.stride(1, 2)]
        )

    def image(self, x):
        """A 2-D convolution, with time as either of its axes."""
        is_last = self.pick(False, True)
        order = 1 if is_last else -1
        x = self.op("Unsqueeze", x, [1])
        x = x if is_last else self.op("Transpose", x, perm=[0, 1, 3, 2])
        pads = [*[1, self.between(0, 2)][::order], *[1, self.between(0, 2)][::order]]
        x = self.op(
            "Conv", x, self.noise(2, 1, 3, 3), pads=pads, strides=[2, self.stride(1, 2)][::order]
        )
        x = x if is_last else self.op("Transpose", x, perm=[0, 1, 3, 2])
        return self.op("Reshape", x, [self.batch, CHANNELS, -1])

    def transposed(self, x):
        stride, taps, group = self.between(1, 3), self.between(1, 5), self.pick(1, 2)
        return self.op(
            "ConvTranspose",
            *(x, self.noise(CHANNELS, CHANNELS // group, taps), self.noise(CHANNELS)),
            group=group,
            strides=[stride],
            dilations=[self.between(1, 2)],
            pads=[self.between(0, 3), self.between(0, 3)],
            output_padding=[self.between(0, stride - 1)],
        )

    def pool(self, x):
        taps, stride = self.between(2, 4), self.stride(1, 2)
        pads = [self.between(0, taps - 1), self.between(0, taps - 1)]
        shared = {"kernel_shape": [taps], "strides": [stride], "pads": pads}
        shared["ceil_mode"] = self.pick(0, 1) if pads[1] == 0 else 0
        if self.pick(False, True):
            return self.op("MaxPool", x, **shared)
        return self.op("AveragePool", x, count_include_pad=self.pick(0, 1), **shared)

    def pad(self, x):
        mode = self.pick("constant", "constant", "reflect", "edge")
        low = -2 if mode == "constant" else 0
        pads = [0, 0, self.between(low, 3), 0, 0, self.between(low, 3)]
        return self.op("Pad", x, pads, np.float32(self.pick(0, 0.5)), mode=mode)

    def reflected(self, x):
        pads = [0, 0, self.between(0, 3), 0, 0, self.between(0, 3)]
        x = self.op("Tanh", self.op("Pad", x, pads, mode=self.pick("reflect", "edge")))
        return self._conv(x, [self.between(2, 6)], strides=[self.stride(1, 2)])

    def crop(self, x):
        bounds = [self.between(0, 3)], [-self.between(0, 3) or END]
        return self.op("Slice", x, *bounds, [2], [self.stride(1, 1, 2)])

    def upsample(self, x):
        scales = np.array([1, 1, self.between(2, 3)], np.float32)
        coordinates = self.pick("asymmetric", "half_pixel")
        return self.op(
            *("Resize", x, "", scales),
            mode=self.pick("nearest", "linear"),
            coordinate_transformation_mode=coordinates,
            nearest_mode="floor" if coordinates == "asymmetric" else "round_prefer_floor",
        )

    def branches(self, x):
        def branch():
            before = self.between(0, 4)
            return self._conv(x, [5], pads=[before, 4 - before])

        if self.pick(False, True):
            return self.op("Add", x, self.op("Mul", branch(), self.op("Sigmoid", branch())))
        joined = self.op("Concat", x, branch(), axis=1)
        return self.op("Conv", joined, self.noise(CHANNELS, 2 * CHANNELS, 1))

    def recurrent(self, x):
        kind, gates = self.pick(("GRU", 3), ("LSTM", 4), ("RNN", 1))
        weights = [self.noise(1, gates * CHANNELS, CHANNELS) for _ in range(2)]
        x = self.op("Transpose", x, perm=[2, 0, 1])
        bias, start = self.noise(1, 2 * gates * CHANNELS), self.noise(1, self.batch, CHANNELS)
        y = self.op(kind, x, *weights, bias, "", start, hidden_size=CHANNELS)
        return self.op("Transpose", self.op("Squeeze", y, [1]), perm=[1, 2, 0])

    def running_sum(self, x):
        small = self.op("Mul", self.op("Tanh", x), np.float32(0.1))
        return self.op("CumSum", small, np.int64(2), exclusive=self.pick(0, 1))

    def folded(self, x):
        """Time goes into the batch, where two branches with different delays meet."""
        rows = [
            self.op("Reshape", self.op("Transpose", y, perm=[0, 2, 1]), [-1, CHANNELS])
            for y in (x, self._conv(x, [3], pads=[1, 1]))
        ]
        y = self.op("Gemm", self.op("Add", *rows), self.noise(CHANNELS, CHANNELS), transB=1)
        y = self.op("Reshape", self.op("Softmax", y), [self.batch, -1, CHANNELS])
        return self.op("Transpose", y, perm=[0, 2, 1])

    def shuffle(self, x):
        """Channels become time, and pairs of positions then become channels, one position later."""
        x = self.op("Reshape", self.op("Transpose", x, perm=[0, 2, 1]), [self.batch, -1, 2])
        x = self.op("Pad", x, [0, 1, 0, 0, 1, 0])
        return self.op(
            "Transpose", self.op("Reshape", x, [self.batch, -1, CHANNELS]), perm=[0, 2, 1]
        )

    def quantized(self, x):
        """A convolution or a max pool in QDQ form. The scales leave no sum halfway between two."""

        def rounded(y):
            parameters = np.float32(1 / 32), np.int8(self.between(-20, 20))
            return self.op(
                "DequantizeLinear", self.op("QuantizeLinear", y, *parameters), *parameters
            )

        pads = [self.between(0, 2), self.between(0, 2)]
        if self.pick(False, True):
            return rounded(self.op("MaxPool", rounded(x), kernel_shape=[3], pads=pads))
        weights = self.random.integers(-60, 60, (CHANNELS, CHANNELS, 3), np.int8)
        weights = self.op("DequantizeLinear", weights, np.float32(1 / 101), np.int8(0))
        return rounded(self.op("Conv", rounded(x), weights, pads=pads))


LAYERS = [
    "conv",
    "same",
    "causal",
    "padded_once",
    "padded_in_front",
    "dilated_copies",
    "image",
    "transposed",
    "pool",
    "pad",
    "reflected",
    "crop",
    "upsample",
    "branches",
    "recurrent",
    "running_sum",
    "folded",
    "shuffle",
]


def fixed_at(model, length):
    """The model as if it had been exported for one length."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    fixed.graph.input[0].type.tensor_type.shape.dim[2].dim_value = length
    return fixed

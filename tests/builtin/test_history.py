"""Ring buffers: steps of random lengths must equal ONNX Runtime on the whole signal."""

import numpy as np
import onnx_ir as ir
import pytest
from support.backend import HOST, QUICK_FORMS, form
from support.open_nets import POISON, OpenNet, Runner

from glowbridge.backends.builtin import compile_network
from glowbridge.bundle.compiled import Status
from glowbridge.graph.network import constant_of
from glowbridge.graph.streams import DOMAIN, HISTORY
from glowbridge.graph.values import constant

END = 1 << 30


class StepNet(OpenNet):
    """A Concat with a constant stands for each History, so the model takes whole signals too."""

    def __init__(self, block, seed=0):
        super().__init__(seed, n=(1, block))
        self.block = block

    def past(self, x, shape, axis, fill=0.0, dtype=np.float32):
        return self.node("Concat", np.full(shape, fill, dtype), x, axis=axis)

    def cut(self, x, start, end, axis=2):
        return self.node("Slice", x, [start], [end or END], [axis])

    def network(self):
        network = super().network()
        network.model.opset_imports[DOMAIN] = 1
        graph = network.model.graph
        for node in list(graph):
            if node.op_type == "Concat" and (past := constant_of(node.inputs[0])) is not None:
                axis = node.attributes.get_int("axis")
                given = {"axis": axis, "size": past.shape[axis], "fill": float(past.flat[0])}
                inputs = [node.inputs[1]]
                if past.min() < past.max():
                    first = past.take([0], axis)
                    inputs.append(constant(first if (past == first).all() else past))
                    inputs[1].name = f"{node.name}/initial"
                    graph.register_initializer(inputs[1])
                new = ir.node(HISTORY, inputs, given, domain=DOMAIN, name=node.name)
                ir.convenience.replace_nodes_and_values(
                    graph, node, [node], [new], node.outputs, new.outputs
                )
        return network

    def signal(self, length):
        return {
            name: self.noise(*(length if n == "n" else n for n in shape))
            for name, shape in self._shapes.items()
        }

    def check_steps(self, stepper, signal, length, atol=2e-5):
        """Step through the signal, and compare each block. Time is the axis that grows."""
        session, start = self._session(), 0
        names = [output.name for output in session.get_outputs()]
        whole = dict(zip(names, session.run(None, signal), strict=True))
        while start < length:
            n = min(self.pick(1, self.block, *[self.integer(1, self.block)] * 2), length - start)
            times = range(start, start + n)
            feeds = signal | {
                x: signal[x].take(times, shape.index("n"))
                for x, shape in self._shapes.items()
                if "n" in shape
            }
            assert stepper.step(n, feeds) == 0
            for name, wanted in whole.items():
                actual = stepper.output(name)
                (axis,) = np.flatnonzero(np.not_equal(actual.shape, wanted.shape))
                rate = wanted.shape[axis] // length
                wanted = wanted.take(range(start * rate, (start + n) * rate), axis)
                np.testing.assert_allclose(
                    np.float64(actual), wanted, 1e-5, atol, err_msg=f"{name} at {times}"
                )
            start += n


class Stepper(Runner):
    """Keeps only the history between calls, and starts from a region that was only zeroed."""

    def __init__(self, network, build):
        super().__init__(network, build)
        self.history = self.io[self.compiled.history.start : self.compiled.history.stop]
        self.history[:] = 0

    def step(self, n, feeds):
        self.io[: self.compiled.history.start], self.work[:] = POISON, POISON
        self._length(self.compiled.lengths[0].extent)[...] = n
        for name, array in feeds.items():
            self._tensor(name)[(*map(slice, array.shape), ...)] = array
        return self.call()


def random_window(net, x, batch, channels, stride=1):
    """A convolution or pool along axis 2, at times with a further delay in front of it."""
    taps, dilation = net.integer(stride + 1, 4), net.pick(1, 2, 5, net.block, 2 * net.block + 3)
    skipped, delay = net.pick(0, 0, 2), net.pick(0, 0, stride, 3 * net.block)
    size = skipped + (taps - 1) * dilation + 1 - stride + delay
    fill = net.pick(0.0, -0.5, net.noise(channels, 1), net.noise(size))
    x = net.past(x, (batch, channels, size), 2, fill)
    x = net.cut(x, skipped, -delay) if skipped or delay else x
    window = {"dilations": [dilation], "strides": [stride]}
    if (kind := net.pick("dense", "dense", "depthwise", "MaxPool", "AveragePool")).endswith("Pool"):
        return net.node(kind, x, kernel_shape=[taps], **window)
    groups = channels if kind == "depthwise" else 1
    weights = net.noise(channels, channels // groups, taps) / 4
    return net.node("Conv", x, weights, group=groups, **window)


def float_cases(block, seed, chains):
    net = StepNet(block, seed)
    for _ in range(chains):
        batch, channels = net.pick(1, 1, 2), net.pick(1, 3, 8, 16)
        x = net.node("Reshape", net.input(batch, channels, "n", 2), [batch, channels, -1])
        x = random_window(net, x, batch, channels, stride=2)
        net.node("Add", random_window(net, net.node("Tanh", x), batch, channels), x)

    # One history has several readers, of which one is another history.
    line = net.past(net.input("n", 3), (3 * block, 3), 0, 1.5)
    delayed = [net.cut(line, start, start - 3 * block, 0) for start in (0, 3 * block - 2)]
    net.node("Sub", delayed[1], net.cut(line, 3 * block, 0, 0))
    net.cut(net.past(delayed[0], (1, 3), 0), 0, -1, 0)
    # An image has time on either axis, and padding along the other.
    image = net.past(net.input(1, 4, "n", 5), (1, 4, 2 * block + 2, 5), 2, net.noise(4, 1, 1))
    net.node("Conv", image, net.noise(6, 4, 3, 3), dilations=[block + 1, 1], pads=[0, 1, 0, 1])
    image = net.past(net.input(1, 4, 5, "n"), (1, 4, 5, 3), 3, net.noise(4, 5, 3))
    net.node("Conv", image, net.noise(4, 1, 3, 2), dilations=[1, 3], pads=[1, 0, 1, 0], group=4)
    return net


@pytest.mark.parametrize("build", QUICK_FORMS)
def test_random_blocks_equal_the_whole_signal(build):
    net = float_cases(block=6, seed=0, chains=3)
    net.check_steps(Stepper(net.network(), build), net.signal(200), 200)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_more_random_layers(seed):
    net = float_cases(block=(3, 19, 40)[seed % 3], seed=seed, chains=7)
    stepper = Stepper(net.network(), form("speed" if seed % 2 else "size"))
    net.check_steps(stepper, net.signal(900), 900)


@pytest.mark.parametrize("build", QUICK_FORMS[:3])
def test_int8_history_starts_at_the_zero_point(build):
    net = StepNet(5)
    for dtype, zero, groups, dilation in [
        (np.int8, -7, 1, 9),
        (np.int8, 20, 1, 3),
        (np.uint8, 131, 8, 2),
    ]:
        grid = np.float32(0.02), dtype(zero)
        x = net.node("QuantizeLinear", net.input(1, 8, "n"), *grid)
        x = net.node("DequantizeLinear", net.past(x, (1, 8, 2 * dilation), 2, zero, dtype), *grid)
        weights = net.random.integers(-127, 128, (8, 8 // groups, 3)).astype(np.int8)
        weights = net.node("DequantizeLinear", weights, np.float32(0.003))
        y = net.node("Conv", x, weights, dilations=[dilation], group=groups)
        net.node("QuantizeLinear", y, *grid)
    stepper = Stepper(net.network(), build)
    assert {layer.operator for layer in stepper.compiled.float_layers} == {"QuantizeLinear"}
    net.check_steps(stepper, net.signal(80), 80, atol=1)


def test_errors_nans_and_resets():
    net = StepNet(4)
    x = net.input(1, 16, "n")
    y = net.node("Conv", net.past(x, (1, 16, 14), 2), net.noise(16, 16, 3), dilations=[7])
    # An input of 100 or more makes this lookup fail, after the layer above has run.
    index = net.node("Cast", net.node("Where", net.node("Greater", x, 99.0), 5.0, 0.0), to=7)
    net.node("Add", y, net.node("Gather", net.noise(2), index))
    stepper, signal = Stepper(net.network(), HOST), net.signal(50)
    signal[x][0, 3, 9] = np.nan
    net.check_steps(stepper, signal, 50)

    before = stepper.history.copy()
    assert stepper.step(2, {x: np.full((1, 16, 2), 100)}) == Status.INDEX_OUT_OF_RANGE
    assert stepper.step(5, {}) == Status.BAD_LENGTH
    np.testing.assert_array_equal(stepper.history, before)
    stepper.history[:] = 0
    net.check_steps(stepper, net.signal(30), 30)


def readers_through_other_primitives(dilation):
    """Each of these layers is lowered with a copy, a reduction or a gather in front of it."""
    net, size = StepNet(4), 2 * dilation
    window = {"dilations": [dilation]}

    def past(batch, channels, fill=0.5):
        return net.past(net.input(batch, channels, "n"), (batch, channels, size), 2, fill)

    grid = np.float32(1 / 32), np.int8(3)
    x = net.node("QuantizeLinear", net.input(1, 8, "n"), *grid)
    x = net.node("DequantizeLinear", net.past(x, (1, 8, size), 2, 3, np.int8), *grid)
    net.node("Conv", x, net.noise(4, 8, 3), **window)
    for batch in (1, 2):
        net.node("Conv", past(batch, 3), net.noise(6, 1, 3), group=3, **window)
    net.node("MaxPool", past(2, 1), kernel_shape=[3], **window)
    image = net.past(net.input(1, 1, "n", 3), (1, 1, size, 3), 2)
    net.node("AveragePool", image, kernel_shape=[3, 3], dilations=[dilation, 1], pads=[0, 1, 0, 1])
    net.node("ConvTranspose", past(1, 2), net.noise(2, 2, 3), pads=[size, size], **window)
    index = net.node("Cast", net.node("Greater", net.input(1), 0.0), to=7)
    net.node("Gather", net.cut(past(1, 3), 0, -size), index, axis=1)
    return net


def test_readers_through_other_primitives_get_only_their_taps():
    net = readers_through_other_primitives(70)
    stepper = Stepper(net.network(), HOST)
    net.check_steps(stepper, net.signal(300), 300)
    longer = compile_network(readers_through_other_primitives(2000).network(), HOST)
    assert longer.activations_size == stepper.compiled.activations_size


def test_a_step_neither_stores_nor_moves_more_than_it_needs():
    net = StepNet(8)
    past = net.past(net.input(1, 8, "n"), (1, 8, 4096), 2)
    net.node("Conv", past, net.noise(8, 8, 3), dilations=[2048])
    net.cut(past, 100, 100 - 4096)
    compiled = compile_network(net.network(), HOST)
    assert len(compiled.history) == 4 * 8 * 4096 + 4
    assert compiled.activations_size <= 4 * 8 * (4 * 8)

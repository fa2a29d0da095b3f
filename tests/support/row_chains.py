"""Random chains of layers, and a way to make the back end run all that it can by rows."""

import numpy as np
from support.quantized_nets import QuantizedNet

from glowbridge.backends.builtin import plans
from glowbridge.backends.builtin.passes.rows.chains import make_chain
from glowbridge.backends.builtin.passes.rows.layers import row_layers
from glowbridge.backends.builtin.passes.rows.search import Segment


class Chains(QuantizedNet):
    """Random networks on images and signals, in float or between QDQ pairs."""

    def __init__(self, seed, is_int8, count, rare=False):
        super().__init__(seed)
        self._is_int8 = is_int8
        kinds = [self._convolved, self._convolved, self._by_channel, self._pool, self._block]
        kinds += [self._branches, self._padded, self._upsampled, self._activated]
        if rare:
            kinds = [*kinds[1:4], self._transposed, self._transposed, self._sliced, self._excited]
            kinds += [self._along_channels, self._stacked]
        for _ in range(count):
            rank = self.pick(1, 2, 2)
            size = (
                [self.integer(16, 70)] if rank == 1 else [self.integer(9, 30), self.integer(3, 7)]
            )
            self._shape = [self.pick(1, 1, 1, 1, 1, 3), self.pick(3, 8, self.integer(1, 12)), *size]
            x = self.real(*self._shape, scale=0.015) if is_int8 else self.input(*self._shape)
            for _ in range(self.integer(2, 4)):
                x = self._stored(self.pick(*kinds)(x))
                if not self.integer(0, 9):
                    self._output(x)
            end = self.pick("GlobalAveragePool", "GlobalMaxPool", None)
            self._output(self.node(end, x) if end else x)

    def _stored(self, x):
        return self.through_bytes(x) if self._is_int8 else x

    def _output(self, x):
        return self.quantized("Identity", x) if self._is_int8 else self.node("Identity", x)

    def _filters(self, count, *shape):
        if self._is_int8:
            return self.unit_weights(count, *shape)
        return self.noise(count, *shape) / np.float32(np.sqrt(np.prod(shape)))

    def _slide(self, keeps_shape=False, dilates=True):
        """Return random attributes of a window, and apply it to the shape."""
        axes = []
        for axis, length in enumerate(self._shape[2:], 2):
            taps = self.pick(1, 3, 3, 5) if keeps_shape else min(self.pick(1, 2, 3, 3, 4), length)
            dilation = self.pick(1, 1, 2, 3) if dilates and 3 * taps <= length else 1
            reach, stride = (taps - 1) * dilation, 1 if keeps_shape else self.pick(1, 1, 2, 2, 3)
            pads = [reach // 2] * 2 if keeps_shape else [self.integer(0, taps - 1) for _ in "ab"]
            self._shape[axis] = (length + sum(pads) - reach - 1) // stride + 1
            axes.append((taps, dilation, stride, *pads))
        taps, dilations, strides, before, after = zip(*axes, strict=True)
        return {
            "kernel_shape": taps,
            "dilations": dilations,
            "strides": strides,
            "pads": before + after,
        }

    def _convolved(self, x, filters=None, **how):
        channels, window = self._shape[1], self._slide(**how)
        filters = self._shape[1] = filters or self.pick(8, 16, self.integer(2, 20))
        weights = self._filters(filters, channels, *window["kernel_shape"])
        return self.node("Conv", x, weights, self.noise(filters), **window)

    def _by_channel(self, x, **how):
        channels, window = self._shape[1], self._slide(**how)
        weights = self._filters(channels, 1, *window["kernel_shape"])
        return self.node("Conv", x, weights, group=channels, **window)

    def _pool(self, x, **how):
        return self.node(
            self.pick("MaxPool", "AveragePool"), x, **self._slide(dilates=False, **how)
        )

    def _block(self, x):
        channels = self._shape[1]
        y = self._stored(self._convolved(x, keeps_shape=True))
        y = self._stored(self._by_channel(y, keeps_shape=True))
        return self.node("Add", x, self._stored(self._convolved(y, channels, keeps_shape=True)))

    def _branches(self, x):
        channels = self._shape[1]
        pooled = self._stored(self._pool(x, keeps_shape=True))
        convolved = self._stored(self._convolved(x, keeps_shape=True))
        self._shape[1] += 2 * channels
        return self.node("Concat", convolved, x, pooled, axis=1)

    def _padded(self, x):
        before, after = ([0, 0, *(self.integer(0, 2) for _ in self._shape[2:])] for _ in "ab")
        self._shape = [sum(each) for each in zip(self._shape, before, after, strict=True)]
        return self.node("Pad", x, np.int64(before + after))

    def _upsampled(self, x):
        scales = [1, 1, *[2] * len(self._shape[2:])]
        self._shape = [n * scale for n, scale in zip(self._shape, scales, strict=True)]
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.node("Resize", x, None, np.float32(scales), **modes)

    def _transposed(self, x):
        channels, rank = self._shape[1], len(self._shape) - 2
        taps, stride, filters = self.integer(2, 4), self.pick(2, 2, 3), self.pick(4, 8)
        pad = self.integer(0, 1)
        self._shape[1:] = [filters, *((n - 1) * stride + taps - pad for n in self._shape[2:])]
        shape = channels, filters, *[taps] * rank
        weights = self.weights(*shape, axis=1) if self._is_int8 else self.noise(*shape) / channels
        window = {"strides": [stride] * rank, "pads": [pad] * rank + [0] * rank}
        return self.node("ConvTranspose", x, weights, **window)

    def _sliced(self, x):
        first, step = min(self.integer(0, 3), self._shape[2] - 1), self.pick(1, 2, 3)
        self._shape[2] = len(range(first, self._shape[2], step))
        return self.node("Slice", x, [first], [999], [2], [step])

    def _excited(self, x):
        return (
            self._gated(x) if self._is_int8 else self.node("Mul", x, self.node("GlobalMaxPool", x))
        )

    def _along_channels(self, x):
        return self.node("Softmax", x, axis=1)

    def _stacked(self, x):
        other = self._stored(self._by_channel(x, keeps_shape=True))
        self._shape[2] *= 2
        return self.node("Concat", x, other, axis=2)

    def _activated(self, x):
        return self.node(self.pick("HardSwish", "Tanh"), x)


def force_loops(monkeypatch, seed):
    """Make the only plan one of the longest chains, with random bands, and return the chains."""
    random, made = np.random.default_rng(seed), []

    class Search:
        def __init__(self, program, *_):
            self._primitives = program.primitives

        def _chain(self, layers, start, end):
            others = self._primitives[:start] + self._primitives[end:]
            shared = {view.buffer for x in others for view in x.reads() + x.writes()}
            written = {x.out.buffer for x in self._primitives[start:end]}
            private = {buffer for buffer in written - shared if buffer.role == "activation"}
            return make_chain(layers[start:end], private)

        def plans(self):
            layers, start = [*row_layers(self._primitives), None], 0
            while start < len(self._primitives):
                ends = range(min(layers.index(None, start), start + 24), start + 1, -1)
                found = ((end, self._chain(layers, start, end)) for end in ends)
                end, chain = next((each for each in found if each[1]), (start + 1, None))
                if chain:
                    made.append(
                        Segment(start, end, 0, 0, chain, int(random.choice([1, 1, 2, 3, 4])))
                    )
                start = end
            yield made

    monkeypatch.setattr(plans, "Search", Search)
    monkeypatch.setattr(plans, "_best_for_their_size", lambda found: found[1:])
    return made

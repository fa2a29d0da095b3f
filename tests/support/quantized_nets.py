"""Graphs of layers between DequantizeLinear and QuantizeLinear."""

import numpy as np
from support.backend import Net


class QuantizedNet(Net):
    def grid(self, scale):
        dtype = self.pick(np.int8, np.uint8)
        zero = np.iinfo(dtype).min + self.pick(0, self.integer(90, 160))
        return np.float32(scale * self.random.uniform(0.7, 1.4)), dtype(zero)

    def real(self, *shape, scale=0.02):
        grid = self.grid(scale)
        integers = self.random.integers(0, 256, shape).astype(grid[1].dtype)
        return self.node("DequantizeLinear", self.feed(integers), *grid)

    def weights(self, *shape, axis=0, scales=None):
        if scales is None:
            scales = self.random.uniform(0.001, 0.004, shape[axis])
        integers = self.random.integers(-128, 128, shape).astype(np.int8)
        return self.node("DequantizeLinear", integers, np.float32(scales), axis=axis)

    def quantized(self, operator, *operands, scale=0.05, **attributes):
        result = self.node(operator, *operands, **attributes)
        return self.node("QuantizeLinear", result, *self.grid(scale))

    def chain(self, length, channels=None):
        """Random layers on an image, with values that stay near 1."""
        self._shape = [
            self.pick(1, 1, 2),
            channels or self.integer(1, 20),
            self.integer(3, 12),
            self.integer(3, 12),
        ]
        kinds = [
            self._dense,
            self._dense,
            self._depthwise,
            self._residual,
            self._gated,
            self._pooled,
            self._joined,
            self._mapped,
        ]
        x = self.real(*self._shape, scale=0.015)
        for _ in range(length):
            x = self.through_bytes(self.pick(*kinds)(x))
        features = self.through_bytes(self.node("GlobalAveragePool", x))
        weights = self.unit_weights(7, self._shape[1])
        scores = self.node("Gemm", self.node("Flatten", features), weights, transB=1)
        self.quantized("Softmax", self.through_bytes(scores), scale=1 / 256)
        self.quantized("Identity", x)

    def through_bytes(self, x):
        grid = self.grid(0.03)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)

    def unit_weights(self, filters, *shape):
        scales = self.random.uniform(0.5, 1.5, filters) / 74 / np.sqrt(np.prod(shape))
        return self.weights(filters, *shape, scales=scales)

    def _window(self, keeps_shape):
        taps = [self.pick(1, 3, 3, 5)] * 2 if keeps_shape else [self.integer(1, 4) for _ in "yx"]
        stride = 1 if keeps_shape else self.pick(1, 1, 2)
        self._shape[2:] = [-(-n // stride) for n in self._shape[2:]]
        pads = [(n - 1) // 2 for n in taps] + [n // 2 for n in taps]
        return taps, {"pads": pads, "strides": [stride] * 2}

    def _dense(self, x, keeps_shape=False):
        channels = self._shape[1]
        filters = self._shape[1] = (
            channels if keeps_shape else self.pick(16, 32, self.integer(1, 40))
        )
        taps, window = self._window(keeps_shape)
        weights = self.unit_weights(filters, channels, *taps)
        return self.node(
            self.pick("Relu", "Identity"),
            self.node("Conv", x, weights, self.noise(filters), **window),
        )

    def _depthwise(self, x):
        channels, (taps, window) = self._shape[1], self._window(False)
        return self.node("Conv", x, self.unit_weights(channels, 1, *taps), group=channels, **window)

    def _residual(self, x):
        return self.node("Add", self.through_bytes(self._dense(x, keeps_shape=True)), x)

    def _gated(self, x):
        means = self.through_bytes(self.node("GlobalAveragePool", x))
        return self.node("Mul", x, self.through_bytes(self.node("Sigmoid", means)))

    def _pooled(self, x):
        taps, window = self._window(False)
        return self.node(self.pick("MaxPool", "AveragePool"), x, kernel_shape=taps, **window)

    def _joined(self, x):
        other = self.through_bytes(self._dense(x, keeps_shape=True))
        self._shape[1] *= 2
        return self.node("Concat", x, other, axis=1)

    def _mapped(self, x):
        if self.integer(0, 1):
            return self.node(self.pick("HardSwish", "Tanh"), x)
        self._shape[2:] = self._shape[:1:-1]
        return self.node("Transpose", x, perm=[0, 1, 3, 2])


class WideNet(QuantizedNet):
    """Each activation has the type that is asked for. Only an int16 one has no zero point."""

    def format(self, dtype, limit):
        limits = np.iinfo(dtype)
        levels = limits.max - limits.min + 1
        zero = 0 if dtype == np.int16 else limits.min + levels * self.random.uniform(0.4, 0.6)
        return np.float32(2 * limit / levels * self.random.uniform(0.9, 1.1)), dtype(zero)

    def real(self, dtype, *shape, limit=2):
        """An input whose values crowd the ends of their range."""
        limits = np.iinfo(dtype)
        margin = (limits.max - limits.min) // 16
        values = self.random.integers(limits.min - margin, limits.max + margin, shape)
        integers = self.feed(values.clip(limits.min, limits.max).astype(dtype))
        return self.node("DequantizeLinear", integers, *self.format(dtype, limit))

    def result(self, real, dtype, limit=3):
        return self.node("QuantizeLinear", real, *self.format(dtype, limit))

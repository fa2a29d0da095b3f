"""Chains of layers that run a few rows at a time give what they give layer by layer."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.backend import Net, form, load_bundle
from support.quantized_nets import QuantizedNet
from typer.testing import CliRunner

import glowbridge
from glowbridge.backends.builtin import plans
from glowbridge.backends.builtin.passes.rows.chains import make_chain
from glowbridge.backends.builtin.passes.rows.layers import row_layers
from glowbridge.backends.builtin.passes.rows.search import Segment
from glowbridge.cli.commands import app
from glowbridge.core.errors import ModelError
from glowbridge.options import BuildOptions
from glowbridge.targets import resolve_target

slow = pytest.mark.slow


class Chains(QuantizedNet):
    """Random networks on images and signals, in float or between QDQ pairs."""

    def __init__(self, seed, is_int8, count):
        super().__init__(seed)
        self._is_int8 = is_int8
        kinds = [self._convolved, self._convolved, self._by_channel, self._pool, self._block]
        kinds += [self._branches, self._padded, self._upsampled, self._activated]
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
            return self._unit_weights(count, *shape)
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


def emulated(cpu, optimize="size"):
    return BuildOptions("net", resolve_target(cpu), optimize)


@pytest.mark.parametrize(
    ("build", "seed", "count"),
    [
        pytest.param(emulated("cortex-m4"), 0, 3, id="m4"),
        pytest.param(emulated("cortex-m4"), 1, 20, id="m4-many", marks=slow),
        pytest.param(emulated("cortex-m4", "speed"), 2, 8, id="m4-speed", marks=slow),
        pytest.param(emulated("cortex-m0plus"), 3, 15, id="m0plus", marks=slow),
        pytest.param(emulated("cortex-m55"), 4, 15, id="m55", marks=slow),
        pytest.param(emulated("rv32imc"), 5, 15, id="rv32", marks=slow),
        pytest.param(emulated("cortex-a53"), 6, 10, id="a53", marks=slow),
        pytest.param(form("size"), 7, 25, id="size", marks=slow),
        pytest.param(form("speed"), 8, 8, id="speed", marks=slow),
    ],
)
def test_integer_chains_give_the_same_bits(build, seed, count, monkeypatch):
    net = Chains(seed, True, count)
    expected = load_bundle(net.network(), replace(build, max_ram=1 << 30)).run(net.feeds)
    chains = force_loops(monkeypatch, seed)
    actual = load_bundle(net.network(), replace(build, max_ram=1)).run(net.feeds)
    assert sum(len(each.chain.line_buffers(each.band)) for each in chains) >= count
    for name, wanted in expected.items():
        np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


@pytest.mark.parametrize(
    ("build", "seed", "count"),
    [
        pytest.param(form("size"), 10, 5, id="size", marks=slow),
        pytest.param(form("size"), 11, 20, id="size-many", marks=slow),
        pytest.param(form("speed"), 12, 10, id="speed", marks=slow),
        pytest.param(replace(form("speed"), threads=2), 13, 4, id="threads", marks=slow),
        pytest.param(emulated("cortex-m4"), 14, 15, id="m4", marks=slow),
    ],
)
def test_float_chains_agree_with_onnx_runtime(build, seed, count, monkeypatch):
    chains = force_loops(monkeypatch, seed)
    Chains(seed, False, count).check(replace(build, max_ram=1))
    assert sum(len(each.chain.line_buffers(each.band)) for each in chains) >= count


def small_mobilenet(side=48):
    """A stem, two inverted residual blocks and a wide layer before the pool, all in int8."""
    net = QuantizedNet()

    def conv(x, channels, filters, taps=1, stride=1, group=1):
        weights = net._unit_weights(filters, channels // group, taps, taps)
        window = {"pads": [taps // 2] * 4, "strides": [stride] * 2, "group": group}
        return net.through_bytes(net.node("Conv", x, weights, **window))

    def block(x, stride):
        return conv(conv(conv(x, 8, 48), 48, 48, 3, stride, group=48), 48, 8)

    x = block(conv(net.real(1, 3, side, side), 3, 8, 3, 2), 2)
    x = net.through_bytes(net.node("Add", x, block(x, 1)))
    net.quantized("GlobalAveragePool", conv(x, 8, 160))
    return net


def compile_for_m4(net, folder, **flags):
    return glowbridge.compile(net.model(), output=folder, target="cortex-m4", verify=False, **flags)


def test_a_budget_takes_the_fastest_plan_that_fits_and_inspect_lists_them(tmp_path):
    net = small_mobilenet()
    manifest = compile_for_m4(net, tmp_path, max_ram="20KiB").manifest
    memory, found = manifest.memory, manifest.plan.alternatives
    sizes = [memory.mutable + plan.activations for plan in found]
    assert sizes[0] > 32 << 10
    assert [plan.instructions for plan in found] == sorted(plan.instructions for plan in found)
    assert memory.ram == next(size for size in sizes if size <= 20 << 10)

    text = CliRunner().invoke(app, ["inspect", str(tmp_path)]).stdout
    CliRunner().invoke(app, ["inspect", str(tmp_path), "--html"])
    page = (tmp_path / f"{manifest.name}.html").read_text()
    assert re.search(rf"this bundle +{memory.ram:,}", text)
    assert all(f"{size:,}" in text and f"{size:,}" in page for size in sizes)


@slow
def test_the_least_that_an_error_names_can_be_reached_for_few_instructions(tmp_path):
    net = small_mobilenet()
    with pytest.raises(
        ModelError, match=r"(?s)at least ([\d,]+) bytes of RAM.*is at 'Conv"
    ) as caught:
        compile_for_m4(net, tmp_path / "none", max_ram="8KiB")
    least = int(re.search(r"at least ([\d,]+)", str(caught.value))[1].replace(",", ""))
    small = compile_for_m4(net, tmp_path / "small", max_ram=least)
    whole = compile_for_m4(net, tmp_path / "whole")
    assert small.manifest.memory.ram == least < whole.manifest.memory.ram / 2
    np.testing.assert_equal(small.run(net.feeds), whole.run(net.feeds))
    assert small._count_instructions(net.feeds) < 1.1 * whole._count_instructions(net.feeds)


@slow
def test_size_takes_what_is_nearly_free_unless_the_flash_has_no_room_for_it(tmp_path):
    net = small_mobilenet(side=96)
    free = compile_for_m4(net, tmp_path / "free").manifest
    whole = free.plan.alternatives[0].activations
    assert free.memory.activations < whole / 3
    tight = compile_for_m4(net, tmp_path / "tight", max_flash=free.memory.flash - 1).manifest
    assert tight.memory.activations == whole


@slow
def test_a_channels_first_image_is_normalized_by_rows_in_a_build_for_speed():
    net = Net()
    x = net.node("Sub", net.input(1, 3, 64, 16), net.noise(3, 1, 1))
    x = net.node("Conv", net.node("Tanh", x), net.noise(8, 3, 3, 3) / 4, pads=[1] * 4)
    net.node("GlobalAveragePool", x)
    memory = net.check(replace(form("speed"), max_ram=1)).manifest.memory
    assert memory.activations < 4 * 3 * 64 * 16 / 2

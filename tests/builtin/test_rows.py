"""Chains of layers that run a few rows at a time give what they give layer by layer."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.backend import Net, form, load_bundle
from support.quantized_nets import QuantizedNet
from support.row_chains import Chains, force_loops
from typer.testing import CliRunner

import glowbridge
from glowbridge.backends.builtin.schedule import tasks
from glowbridge.cli.commands import app
from glowbridge.core.errors import ModelError
from glowbridge.options import BuildOptions
from glowbridge.targets import resolve_target

slow = pytest.mark.slow
RARE = 100  # From this seed on, the chains have the less common layers.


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
        pytest.param(form("size"), RARE, 14, id="rare", marks=slow),
        pytest.param(form("speed"), 8, 8, id="speed", marks=slow),
    ],
)
def test_integer_chains_give_the_same_bits(build, seed, count, monkeypatch):
    check_same_bits(Chains(seed, True, count, rare=seed >= RARE), build, seed, count, monkeypatch)


@slow
def test_chains_with_16_bit_activations_give_the_same_bits(monkeypatch):
    class Mixed(Chains):
        def through_bytes(self, x):
            grid = self.pick(self.grid(0.03), (np.float32(2e-4), np.int16(0)))
            return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)

    check_same_bits(Mixed(30, True, 8), emulated("cortex-m4"), 30, 8, monkeypatch)


def check_same_bits(net, build, seed, count, monkeypatch):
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
        pytest.param(form("size"), RARE + 1, 20, id="rare", marks=slow),
        pytest.param(form("speed"), 12, 10, id="speed", marks=slow),
        pytest.param(form("size", cc="g++ -Wall -Wextra -Werror"), 15, 3, id="gcc", marks=slow),
        pytest.param(emulated("cortex-m4"), 14, 15, id="m4", marks=slow),
    ],
)
def test_float_chains_agree_with_onnx_runtime(build, seed, count, monkeypatch):
    chains = force_loops(monkeypatch, seed)
    Chains(seed, False, count, rare=seed >= RARE).check(replace(build, max_ram=1))
    assert sum(len(each.chain.line_buffers(each.band)) for each in chains) >= count


@slow
def test_the_calls_in_a_loop_are_divided_among_tasks(monkeypatch):
    monkeypatch.setattr(tasks, "_LEAST_CYCLES", 10)
    force_loops(monkeypatch, 13)
    plan = Chains(13, False, 4).check(replace(form("size"), threads=3, max_ram=1)).manifest.plan
    start, end, *_ = (i for i, call in enumerate(plan.calls) if call.kernel == "row_loop")
    assert any(call.tasks > 1 for call in plan.calls[start:end])


def small_mobilenet(side=48):
    """A stem, two inverted residual blocks and a wide layer before the pool, all in int8."""
    net = QuantizedNet()

    def conv(x, channels, filters, taps=1, stride=1, group=1):
        weights = net.unit_weights(filters, channels // group, taps, taps)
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


@slow
def test_a_budget_counts_the_marker_of_a_state(tmp_path):
    net = Net()
    x = net.node("Conv", net.input(1, 2, 16, 8), net.noise(16, 2, 3, 3), pads=[1] * 4)
    y = net.node("Add", net.node("GlobalAveragePool", x), state := net.input(1, 16, 1, 1))
    flags = {"output": tmp_path, "state": f"{state}={y}", "verify": False}
    ram = glowbridge.compile(net.model(), **flags).manifest.memory.ram
    manifest = glowbridge.compile(net.model(), max_ram=ram - 1, **flags).manifest
    assert manifest.memory.ram < ram
    assert manifest.optimize == "speed"

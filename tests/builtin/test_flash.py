"""Speed is bought with flash only where it pays, and `--max-flash` gives it up again."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.backend import Net

import glowbridge
from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.memory.regions import lay_out
from glowbridge.backends.builtin.passes import optimize
from glowbridge.backends.builtin.schedule import schedule
from glowbridge.bundle.manifest import Manifest, Memory
from glowbridge.bundle.plan import Plan, PlannedCall, Tradeoff
from glowbridge.core.errors import ModelError
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions, parse_build_options
from glowbridge.pipeline.budgets import build_within_limits


def conv(net, x, channels, filters, taps=3, stride=1):
    weights = net.noise(filters, channels, taps, taps) / np.float32(taps * channels**0.5)
    return net.node("Conv", x, weights, pads=[taps // 2] * 4, strides=[stride] * 2)


@pytest.mark.slow
def test_a_deep_network_at_most_doubles_on_any_target():
    net = Net()
    x, channels = net.input(1, 64, 56, 56), 64
    for filters in (64, 128, 256, 512):
        for _ in range(4):
            x, channels = conv(net, x, channels, filters, stride=filters // channels), filters
    model = net.model()
    network = normalize(model, ModelOptions())
    for target in ("x86-64", "x86-64-v3", "x86-64-v4", "aarch64", "cortex-a7"):
        build = parse_build_options(target=target)
        (program,) = optimize(lower(network), build)
        calls = schedule(program, build)
        regions = lay_out(calls, [*program.inputs, *program.outputs])
        assert len(regions.constants) <= 2 * model.ByteSize()
        assert [call.kernel for call in calls].count("winograd") >= 13


def test_the_least_time_for_each_byte_is_given_up_first():
    offers = [
        Tradeoff(kind="Winograd weights", layers=(name,), extra_bytes=size, saved_cycles=cycles)
        for name, size, cycles in [("good", 400, 800), ("poor", 100, 50), ("fair", 200, 200)]
    ]

    def make(build, notices):
        kept = [x for x in offers if x.key not in build.given_up and build.optimize == "speed"]
        code = 50 if build.optimize == "speed" else 20
        constant = 1000 + sum(x.extra_bytes for x in kept)
        return Manifest(
            **dict.fromkeys(("name", "backend", "target"), "net"),
            optimize=build.optimize,
            memory=Memory(constant=constant, code=code, mutable=0, activations=0, alignment=1),
            inputs=(),
            outputs=(),
            notices=notices,
            plan=Plan(calls=[PlannedCall(layers=(), kernel="map")], tradeoffs=kept),
        )

    def outcome(limit):
        build = replace(parse_build_options(optimize="speed"), max_flash=limit)
        manifest, _ = build_within_limits(make, build)
        return manifest.optimize, [x.layers[0] for x in manifest.plan.tradeoffs]

    assert outcome(1750) == ("speed", ["good", "poor", "fair"])
    assert outcome(1749) == ("speed", ["good", "fair"])
    assert outcome(1649) == ("speed", ["good"])
    assert outcome(1050) == ("speed", [])
    assert outcome(1049) == ("size", [])
    with pytest.raises(ModelError, match="at least 1,020 bytes of flash"):
        outcome(1019)


@pytest.mark.slow
def test_every_budget_down_to_the_least_gives_a_verified_bundle(tmp_path):
    net = Net()
    conv(net, conv(net, net.input(1, 32, 24, 24), 32, 32), 32, 32)
    rows = net.node("Gather", net.noise(200, 16), net.feed(net.random.integers(0, 200, (120, 1))))
    net.node("LSTM", rows, net.noise(1, 128, 16) / 4, net.noise(1, 128, 32) / 4, hidden_size=32)

    def build(**limits):
        return glowbridge.compile(net.model(), output=tmp_path, target="x86-64", **limits).manifest

    free = build()
    assert {x.kind for x in free.plan.tradeoffs} == {"Winograd weights", "look-up table"}
    tight = build(max_flash=free.memory.flash - 1)
    (lost,) = {*free.plan.tradeoffs} - {*tight.plan.tradeoffs}
    assert lost.cycles_per_byte == min(x.cycles_per_byte for x in free.plan.tradeoffs)
    assert f"does without the {lost.kind} of 1 layer" in " ".join(tight.notices)
    with pytest.raises(ModelError, match="at least") as error:
        build(max_flash=1000)
    least = int(re.search(r"at least ([\d,]+)", str(error.value))[1].replace(",", ""))
    smallest = build(max_flash=least)
    assert (smallest.memory.flash, smallest.optimize) == (least, "size")


def test_each_phase_of_a_transposed_convolution_pays_for_its_own_weights():
    net = Net()
    net.node("ConvTranspose", net.input(1, 32, 24, 24), net.noise(32, 32, 6, 6), strides=[2, 2])
    build = parse_build_options(target="x86-64-v3")
    (program,) = optimize(lower(normalize(net.model(), ModelOptions())), build)
    regions = lay_out(schedule(program, build), [*program.inputs, *program.outputs])
    extra = sum(x.extra_bytes for x in regions.recorded.tradeoffs)
    assert extra > 0
    assert len(regions.constants) == pytest.approx(4 * 32 * 32 * 36 + extra, rel=0.01)

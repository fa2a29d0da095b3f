"""Helpers for tests that build bundles for other CPUs and run them under emulators."""

import pytest
from support.backend import Net
from support.bundles import edit_manifest

import glowbridge
from glowbridge.bundle.checksums import checksum
from glowbridge.bundle.folder import read_manifest
from glowbridge.options import parse_build_options, parse_model_options
from glowbridge.pipeline import compile_model
from glowbridge.runtime.unsupported import target_of, why_unsupported
from glowbridge.targets import TARGETS, toolchain
from glowbridge.targets.symbols import versioned


def needs_emulator(name):
    if reason := why_unsupported(TARGETS[name]):
        pytest.skip(f"{name} can't run here: {reason}")


def compiled(model, folder, target, **flags):
    """The manifest and the verification, which `glowbridge.compile` doesn't return."""
    build = parse_build_options(target=target, name="net", **flags)
    return compile_model(model, None, folder, parse_model_options(), build)


def unverified(model, folder, target, **flags):
    return glowbridge.compile(
        model, output=folder, name="net", target=target, verify=False, **flags
    )


def every_kernel(last="Tanh"):
    """A tiny network with ragged sizes, which ends in the operator `last` and a softmax."""
    net = Net()
    x = net.node("Gather", net.noise(7, 3, 5), net.feed([[1, 6, 0, 2, 5]]))
    x = net.node("Conv", x, net.noise(6, 5, 2, 2), net.noise(6), pads=[1, 1, 0, 0])
    x = net.node("Conv", net.node("Relu", x), net.noise(6, 1, 3, 3), group=6, pads=[1] * 4)
    x = net.node("ReduceMean", net.node("MaxPool", x, kernel_shape=[2, 2]), [2], keepdims=0)
    x = net.node("LayerNormalization", net.node("Transpose", x, perm=[2, 0, 1]), net.noise(6))
    x = net.node("Squeeze", net.node("GRU", x, *net.noise(2, 1, 18, 6), hidden_size=6), [1])
    net.node("Softmax", net.node(last, net.node("MatMul", x, net.noise(6, 5))))
    return net


def plant_entry_point(folder, body):
    """Put faulty code in the object's place, as a faulty back end would."""
    source = folder / "faulty.cpp"
    linked = versioned("net", read_manifest(folder).compile_id)
    source.write_text(
        f'#include "net.h"\nint net(uint8_t *c, uint8_t *m, uint8_t *a) {{{body}}}\n'
        f'extern "C" int plain(uint8_t *, uint8_t *, uint8_t *) __asm__("net") '
        f'__attribute__((alias("{linked}")));'
    )
    toolchain.compile_object(source, folder / "net.o", target_of(read_manifest(folder)), [])
    digest = checksum((folder / "net.o").read_bytes())
    edit_manifest(folder, lambda fields: fields["checksums"].update({"net.o": digest}))

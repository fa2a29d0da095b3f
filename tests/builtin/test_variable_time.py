"""The report names the layers whose time depends on their data, and no others."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.backend import Net
from typer.testing import CliRunner

from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.passes import optimize
from glowbridge.backends.builtin.schedule import schedule
from glowbridge.backends.builtin.schedule.variable_time import variable_times
from glowbridge.bundle.folder import read_manifest
from glowbridge.cli.commands import app
from glowbridge.normalize import normalize
from glowbridge.options import ModelOptions, parse_build_options


def causes(net, target, **options):
    build = parse_build_options(target=target, **options)
    program = optimize(lower(normalize(net.model(), ModelOptions())), build)[0]
    found = variable_times(program, schedule(program, build), build.target, None)
    return {record.cause: record for record in found}


def convolution():
    net = Net()
    net.node("Conv", net.input(1, 32, 16, 16), net.noise(32, 32, 3, 3))
    return net


def test_a_convolution_varies_only_by_its_method_and_the_cpu():
    net = convolution()
    found = causes(net, "x86-64-v3")
    assert list(found) == ["Winograd fallback", "denormals"]
    assert 1.5 < found["Winograd fallback"].slowdown < 5
    assert list(causes(net, "aarch64", optimize="size")) == []
    assert list(causes(net, "cortex-m0plus")) == ["software floats"]


def test_control_flow_and_searches_give_their_worst_cases():
    net = Net()
    x = net.input(8)

    def body(nodes, inputs, outputs):
        ends = ([helper.make_tensor_value_info(*end) for end in side] for side in (inputs, outputs))
        return helper.make_graph([helper.make_node(*node) for node in nodes], "body", *ends)

    then, otherwise = (
        body([(op, [x], [op])], [], [(op, TensorProto.FLOAT, [8])]) for op in ("Neg", "Sin")
    )
    net.node("If", net.feed(np.array(True)), then_branch=then, else_branch=otherwise)
    halving = body(
        [("Mul", ["v", "v"], ["w"]), ("Less", ["w", "v"], ["more"])],
        [("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, []), ("v", TensorProto.FLOAT, [])],
        [("more", TensorProto.BOOL, []), ("w", TensorProto.FLOAT, [])],
    )
    net.node("Loop", np.array(12), np.array(True), net.input(), body=halving)
    net.node("NonMaxSuppression", net.input(1, 20, 4), net.input(1, 2, 20), [3])
    net.node("NonZero", x)
    found = causes(net, "aarch64")
    expected = {"branch", "loop", "suppression", "search", "computed length", "maths library"}
    assert found.keys() == expected
    assert found["loop"].worst_case == "all 12 iterations"
    assert found["suppression"].worst_case.startswith("120 comparisons")


@pytest.mark.parametrize(("target", "named"), [("x86-64", "Round Tan"), ("x86-64-v3", "Tan")])
def test_only_functions_that_the_object_calls_are_named(target, named, tmp_path):
    net = Net()
    net.node("Round", net.input(8))
    net.node("Tan", net.input(8))
    onnx.save(net.model(), tmp_path / "m.onnx")
    flags = ["-o", str(tmp_path / "out"), "--no-verify", "--target", target]
    CliRunner().invoke(app, ["compile", str(tmp_path / "m.onnx"), *flags])
    records = read_manifest(tmp_path / "out").variable_time
    found = [x.worst_case.split()[-1] for x in records if x.cause == "maths library"]
    assert sorted(found) == named.split()


def test_compile_and_inspect_print_it(tmp_path):
    onnx.save(convolution().model(), tmp_path / "m.onnx")
    compiling = ["compile", tmp_path / "m.onnx", "-o", tmp_path / "out", "--no-verify"]
    for command in ([*compiling, "--target=x86-64"], ["inspect", tmp_path / "out"]):
        text = " ".join(CliRunner().invoke(app, list(map(str, command))).stdout.split())
        assert "time depends on the data: Winograd fallback in" in text
        assert "times as long" in text

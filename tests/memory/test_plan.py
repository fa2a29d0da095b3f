"""Tests the manifest's memory plan, and the reports that are made from it."""

import json
import re

import numpy as np
import onnx
import pytest
from support.backend import Net
from support.graphs import parse
from typer.testing import CliRunner

import glowbridge
from glowbridge.bundle.plan import PlannedCall
from glowbridge.cli.commands import app
from glowbridge.core.errors import BundleError, ModelError

HOSTILE = '</title><script>alert("x")</script>'


def model():
    net = Net()
    x = net.input(6, 8)
    for shape in [(8, 16), (16, 300), (300, 200), (200, 4)]:
        x = net.node("MatMul", x, net.noise(*shape))
    proto = net.model()
    for node, name in zip(proto.graph.node, [HOSTILE, "widen", "widest", "narrow"], strict=True):
        node.name = name
    return onnx.shape_inference.infer_shapes(proto)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan")
    glowbridge.compile(model(), output=path, name="net", verify=False)
    return path


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_the_manifest_lists_calls_and_buffers(folder):
    manifest = json.loads((folder / "net.json").read_text())
    calls, buffers = manifest["plan"]["calls"], manifest["plan"]["buffers"]
    assert [call["layers"] for call in calls] == [[HOSTILE], ["widen"], ["widest"], ["narrow"]]
    assert [call["multiply_adds"] for call in calls] == [768, 28_800, 360_000, 4_800]
    spans = [(buffer["size"], buffer["first"], buffer["last"]) for buffer in buffers]
    assert spans == [(384, 0, 1), (7200, 1, 2), (4800, 2, 3)]
    assert sum(call["weights"] for call in calls) == pytest.approx(
        manifest["memory"]["constant"], 0.01
    )


def test_limits_name_the_layers_that_cost_most(tmp_path):
    with pytest.raises(ModelError) as caught:
        glowbridge.compile(model(), output=tmp_path, max_ram="1KiB", max_flash="1KiB")
    message = str(caught.value)
    # The smallest plan takes one row at a time.
    assert re.search(r"peak is at 'widest'.*\n +1,200 for 'widen'\n +800 for 'widest'", message)
    assert re.search(r"largest weights.*\n +[\d,]+ for 'widest'", message)


def test_the_items_of_the_peak_add_up_to_the_activations():
    # Each result is needed on the way down and again on the way back, so all are live at once.
    down = " ".join(f"b{i + 1} = MatMul(b{i}, b{i})" for i in range(6))
    back = " ".join(f"s{i - 1} = MatMul(s{i}, b{i})" for i in range(6, 0, -1))
    net = parse(f"net (float[3,3] b0) => (float[3,3] s0) {{ {down} s6 = Softmax(b6) {back} }}")
    with pytest.raises(ModelError) as caught:
        glowbridge.compile(net, max_ram=64)
    message = str(caught.value).replace(",", "")
    items = re.findall(r"\n +(\d+) for ", message)
    assert "more buffer" in message and "alignment" in message
    assert f": {sum(map(int, items))} of activations" in message


def test_the_page_stands_alone_and_names_stay_text(folder, tmp_path):
    assert inspect(folder, "--html").exit_code == 0
    assert inspect(folder, "--html", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert page == (folder / "net.html").read_text()
    assert page.count('<a href="#call') == 3
    assert "360,000" in page
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<link|src=|https?:", page)


def test_the_page_replaces_no_other_kind_of_file(folder):
    assert inspect(folder, "--html", folder / "net.h").exit_code == 2
    assert inspect(folder, folder / "other.html").exit_code == 2


def test_a_manifest_without_a_plan_opens_and_one_with_a_broken_plan_is_refused(tmp_path):
    glowbridge.compile(model(), output=tmp_path, name="net", verify=False)
    manifest = json.loads((tmp_path / "net.json").read_text())
    plan = manifest.pop("plan")
    (tmp_path / "net.json").write_text(json.dumps(manifest))
    assert glowbridge.load(tmp_path).run(x0=np.zeros((6, 8), np.float32))
    assert inspect(tmp_path, "--html").exit_code == 0
    (tmp_path / "net.json").write_text(json.dumps({**manifest, "plan": {**plan, "peak": 9}}))
    with pytest.raises(BundleError, match="plan"):
        glowbridge.load(tmp_path)


def test_joined_layer_names_are_shortened_in_titles():
    call = PlannedCall(layers=("fc/Relu;fc/MatMul", "fc/Relu;fc/MatMul_1", "out"), kernel="matmul")
    assert call.title == "fc/Relu, out"

"""Tests that a fault planted in each stage is localized to that stage and to the right layer."""

import json
from dataclasses import replace

import onnx
import pytest
from onnx import numpy_helper
from support import small_models
from support.faults import edit_weights, plant
from support.small_models import model_of, node, random_weights
from typer.testing import CliRunner

import glowbridge
from glowbridge import VerificationError, pipeline
from glowbridge.backends import builtin
from glowbridge.cli.commands import app
from glowbridge.verify.localization.bisection import Bisection, Layer


def spoil(array):
    array.flat[1] += 0.5


def spoiling(name):
    return lambda graph: edit_weights(graph.initializers[name], spoil)


def spoiled(model, name):
    [tensor] = [tensor for tensor in model.graph.initializer if tensor.name == name]
    array = numpy_helper.to_array(tensor).copy()
    spoil(array)
    tensor.CopyFrom(numpy_helper.from_array(array, name))
    return model


def branching():
    """The layer called `right` is on one of two branches, with right layers before and after."""
    nodes = [
        node("MatMul", ["x", "w0"], ["a"], "stem"),
        node("MatMul", ["a", "w1"], ["b"], "left"),
        node("MatMul", ["a", "w2"], ["c"], "right"),
        node("Add", ["b", "c"], ["d"], "join"),
        node("Tanh", ["d"], ["y"], "squash"),
    ]
    weights = random_weights(w0=(4, 4), w1=(4, 4), w2=(4, 4))
    return model_of(nodes, {"x": [1, 4]}, {"y": [1, 4]}, weights)


def failure_of(model, *arguments, **flags):
    with pytest.raises(VerificationError) as caught:
        glowbridge.compile(model, *arguments, **flags)
    return str(caught.value)


def verify(*arguments, status=1):
    result = CliRunner().invoke(app, ["verify", *map(str, arguments), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_a_fault_in_the_back_end(monkeypatch):
    plant(monkeypatch, spoiling("w2"))
    message = failure_of(small_models.classifier(), layout="nhwc")
    assert "stage: back end" in message
    assert "first layer that differs: 'c2' (Conv)" in message


def test_a_fault_in_a_recurrent_layer_that_shows_only_with_state(monkeypatch):
    plant(monkeypatch, spoiling("R"))
    message = failure_of(small_models.recurrent(steps=1))
    assert "runs from random states" in message
    assert "stage: back end" in message
    assert "first layer that differs: 'cell' (LSTM)" in message


def test_a_fault_that_probing_hides_is_not_pinned_on_a_layer(monkeypatch):
    plant(monkeypatch, lambda graph: len(graph.outputs) > 1 or spoiling("w2")(graph))
    message = failure_of(branching())
    assert "stage: back end" in message
    assert "first layer known to differ: 'squash'" in message
    assert "the fault vanishes" in message


def test_a_shipped_object_that_a_fresh_build_does_not_give(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        plant(patch, spoiling("w2"))
        glowbridge.compile(branching(), output=tmp_path, no_verify=True)
    fault = verify(tmp_path)["fault"]
    assert (fault["stage"], fault["layer"]) == ("back end", None)
    assert "differs from a fresh build" in fault["note"]


def test_a_fault_in_normalizing(monkeypatch):
    normalize = pipeline.model_loader.normalize

    def faulty(*arguments):
        network = normalize(*arguments)
        spoiling("w2")(network.model.graph)
        return network

    monkeypatch.setattr(pipeline.model_loader, "normalize", faulty)
    message = failure_of(branching())
    assert "stage: normalize" in message
    assert "first layer that differs: 'right' (MatMul)" in message


def test_a_fault_in_the_loader(monkeypatch):
    lay_out_state = builtin.lay_out_state

    def faulty(states, *arguments):
        return lay_out_state([replace(s, reset=s.reset + 1) for s in states], *arguments)

    monkeypatch.setattr(builtin, "lay_out_state", faulty)
    assert "stage: loader" in failure_of(small_models.recurrent())


def test_another_model_with_one_changed_weight(tmp_path):
    glowbridge.compile(branching(), output=tmp_path / "out", no_verify=True)
    onnx.save(spoiled(branching(), "w2"), tmp_path / "other.onnx")
    fault = verify(tmp_path / "out", "--model", tmp_path / "other.onnx")["fault"]
    assert (fault["stage"], fault["layer"], fault["tensor"]) == ("model", "right", "c")
    assert 1e-3 < fault["error"] < 10
    assert fault["unchecked"] == []


NETWORK = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.act = nn.Embedding(9, width), nn.ReLU(inplace=True)
        self.body = nn.Sequential(nn.Linear(width, width), self.act, nn.Linear(width, width))
        self.head = nn.Linear(width, 2)

    def forward(self, tokens):
        return self.head(self.act(self.body(self.embed(tokens)).tanh()))
"""


@pytest.mark.slow
def test_a_fault_in_the_export_of_a_pytorch_file(monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "net.py").write_text(NETWORK)
    exec(NETWORK, namespace := {})
    torch.manual_seed(0)
    module = namespace["Net"](6)
    torch.save(module.state_dict(), tmp_path / "net.pth")
    load_model = pipeline.model_loader.load_model

    def faulty(*arguments):
        source = load_model(*arguments)
        return replace(source, proto=spoiled(source.proto, "body.2.bias"))

    with monkeypatch.context() as patch:
        patch.setattr(pipeline.model_loader, "load_model", faulty)
        tokens = torch.tensor([[1, 2, 3]])
        glowbridge.compile(module, tokens, output=tmp_path / "out", no_verify=True)
    flags = ["--model", tmp_path / "net.pth", "--module", f"{tmp_path}/net.py:Net"]
    flags += ["--module-arg", "width=6"]
    fault = verify(tmp_path / "out", *flags)["fault"]
    assert (fault["stage"], fault["layer"].partition("/")[0]) == ("model", "body.2")

    monkeypatch.setattr(
        pipeline.model_loader,
        "load_model",
        lambda path, *rest: (load_model if path.suffix == ".onnx" else faulty)(path, *rest),
    )
    fault = verify(tmp_path / "out", *flags)["fault"]
    assert (fault["stage"], fault["layer"].partition("/")[0]) == ("export", "body.2")


def test_flags_for_a_model_need_one(tmp_path):
    assert "--model" in verify(tmp_path, "--trust-pickle", status=2)["error"]


@pytest.mark.parametrize("first", [0, 1, 1234, 4998, 4999])
def test_a_long_graph_takes_few_rounds(first):
    layers = {str(i): Layer(str(i), "Add", (str(i - 1), str(i - 3))) for i in range(5000)}
    rounds = []

    def compare(names):
        rounds.append(len(names))
        return {name: float(int(name) >= first) for name in names}

    search = Bisection(layers, "4999", 1.0)
    search.narrow(compare, layers, at_once=64)
    assert (search.tensor, search.suspects()) == (str(first), [])
    assert len(rounds) <= 4
    assert max(rounds) <= 64

"""A `--shape` needs no name where the model has one input."""

import pytest
import torch
from support.graphs import noise, parse

from glowbridge import UsageError
from glowbridge.core.progress import silent
from glowbridge.graph.network import static_shape
from glowbridge.options import parse_model_options
from glowbridge.pipeline.model_loader import load_and_normalize

TWO_INPUTS = "g (float[N,M] a, float[K] b) => (y) { y = Add(a, b) }"


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(1, 3))

    def forward(self, frame, gain=None):
        self.level += frame
        return self.level * 2


def shapes(model, **flags):
    loaded = load_and_normalize(model, None, parse_model_options(**flags), silent)
    assert "" not in loaded.options.shapes  # A bundle records these.
    return {value.name: static_shape(value) for value in loaded.network.model.graph.inputs}


def test_weights_that_are_listed_as_inputs_do_not_count():
    model = parse("g (float[N,M] a, float[3] b) => (y) { y = Add(a, b) }", b=noise(3))
    assert shapes(model, shape="2,3") == {"a": (2, 3)}


def test_inputs_that_other_flags_name_do_not_count():
    assert shapes(parse(TWO_INPUTS), shape="2,3", const="b=1,2,3") == {"a": (2, 3)}
    assert shapes(parse(TWO_INPUTS), shape=["3", "a=2,3"]) == {"a": (2, 3), "b": (3,)}
    model = parse("g (float[N] a, float[3] b) => (y) { y = Add(a, b) }")
    assert shapes(model, shape="3", state="b=y") == {"a": (3,), "b": (3,)}


def test_either_layout_and_a_cut():
    text = "g (float[N,3,H,W] a) => (y) { t = Conv(a, w) y = Relu(t) }"
    model = parse(text, w=noise(2, 3, 1, 1))
    for shape in ("1,3,8,6", "1,8,6,3"):
        assert shapes(model, shape=shape, layout="nhwc", output_tensor="t") == {"a": (1, 8, 6, 3)}


@pytest.mark.parametrize("no_state", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_module_with_state_and_an_optional_argument(no_state):
    assert shapes(Smoother(), shape=torch.Size([1, 3]), no_state=no_state)["frame"] == (1, 3)


@pytest.mark.slow
def test_an_exported_program(tmp_path):
    dynamic = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(2, 3),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "m.pt2")
    assert shapes(tmp_path / "m.pt2", shape="[5, 3]") == {"input": (5, 3)}


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (parse(TWO_INPUTS), {}, "inputs 'a', 'b', .* --shape a=2x3"),
        (torch.nn.Bilinear(3, 3, 1), {}, "inputs 'input1', 'input2', .* --shape input1=2x3"),
        (parse(TWO_INPUTS), {"const": ["a=1", "b=1"]}, "no input left"),
        (parse(TWO_INPUTS), {"input_tensor": "b"}, "--shape b=2x3"),
    ],
)
def test_an_unclear_shape_is_refused(model, flags, message):
    with pytest.raises(UsageError, match=message):
        shapes(model, shape="2x3", **flags)

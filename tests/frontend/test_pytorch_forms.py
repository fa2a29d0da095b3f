"""Modules in other forms: held in 16-bit floats, reparametrized, or exported as a program."""

import numpy as np
import pytest
import torch
from support.graphs import assert_close, noise, run
from torch import nn

from glowbridge.core.errors import ModelError
from glowbridge.frontend import load_model
from glowbridge.normalize import normalize
from glowbridge.options import InputShape, ModelOptions


class Scaled(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.mix, self.dtype = nn.Linear(3, 2, dtype=dtype), dtype
        self.offset = torch.rand(2, dtype=dtype)  # `float()` doesn't reach a plain attribute.

    def forward(self, x, *, gain):
        return self.mix(x.to(self.dtype)) * gain + self.offset


def test_bfloat16_is_widened_in_a_copy():
    module = Scaled(torch.bfloat16)
    examples = {"x": torch.ones(2, 3, dtype=torch.bfloat16), "gain": 2.0}
    source, x = load_model(module, examples, ModelOptions()), noise(2, 3)
    weight, bias, offset = (
        t.detach().float().numpy() for t in (*module.parameters(), module.offset)
    )
    expected = {"output": (x @ weight.T + bias) * 2 + offset}
    assert_close(run(source.proto, {"x": x}), expected)
    assert_close(source.run_original({"x": x}), expected)
    assert "widened to float32" in source.notices[0]
    assert module.mix.weight.dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_float16_module_takes_the_type_of_its_inputs(dtype):
    options = ModelOptions({"input": InputShape((2, 3), dtype)})
    source = load_model(nn.Linear(3, 2).half(), None, options)
    assert run(source.proto, {"input": np.ones((2, 3), dtype)})["output"].dtype == dtype


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda program: program, marks=pytest.mark.slow),
        lambda program: program.module(),
    ],
)
def test_an_exported_program_needs_no_examples_and_is_left_usable(form):
    module, feeds = Scaled().eval(), {"x": noise(2, 3), "gain": noise(2)}
    x, gain = map(torch.tensor, feeds.values())
    program = torch.export.export(module, (x,), {"gain": gain})
    given = form(program)
    before = str(given.graph)
    source = load_model(given, None, ModelOptions())
    assert source.name == "Scaled"
    assert_close(run(source.proto, feeds), {"output": module(x, gain=gain).detach().numpy()})
    assert str(given.graph) == before


def test_a_program_in_training_mode_is_refused():
    program = torch.export.export(nn.Dropout().train(), (torch.ones(2),))
    with pytest.raises(ModelError, match="exported in training mode"):
        load_model(program.module(), None, ModelOptions())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_is_no_state_and_gets_no_notice():
    layers = (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm)
    module = nn.Sequential(*(normed(nn.Linear(3, 3)) for normed in layers))
    source = load_model(module, noise(1, 3), ModelOptions())
    network = normalize(source.proto, ModelOptions())
    assert (source.notices, network.notices, network.states) == ((), (), ())

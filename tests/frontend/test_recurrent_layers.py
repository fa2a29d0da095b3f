"""PyTorch's recurrent layers and cells export as ONNX's, with the same results."""

import numpy as np
import pytest
import torch
from support.graphs import assert_close, noise, run_network
from torch import nn

from glowbridge.frontend import load_model
from glowbridge.normalize import normalize
from glowbridge.options import parse_model_options


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read(module, *shapes, **flags):
    options = parse_model_options(shape=shapes, **flags)
    source = load_model(module, None, options)
    return source, normalize(source.proto, options)


def pairs(network):
    return {state.input: state.output for state in network.states}


def assert_same_on_noise(source, network):
    feeds = {
        value.name: noise(*(dim.dim_value for dim in value.type.tensor_type.shape.dim), seed=seed)
        for seed, value in enumerate(source.proto.graph.input)
    }
    assert_close(run_network(network, feeds), source.run_original(feeds))


def test_cells_that_pass_their_state_have_it_paired():
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTMCell(4, 3), nn.GRUCell(3, 3, bias=False)
            self.rnn = nn.RNNCell(3, 3, nonlinearity="relu")

        def forward(self, x, hx, a, b):
            h, c = self.lstm(x, hx)
            a = self.gru(h, a)
            return self.rnn(a, b), c, a, h

    source, network = read(Cells(), "x=2x4", "hx_0=2x3", "hx_1=2x3", "a=2x3", "b=2x3")
    expected = {"b": "output_0", "hx_1": "output_1", "a": "output_2", "hx_0": "output_3"}
    assert pairs(network) == expected
    assert_same_on_noise(source, network)


def test_a_cell_without_state_has_it_lifted_only_on_request():
    source, network = read(nn.LSTMCell(4, 3), "input=1x4")
    assert not network.states and "each call starts afresh" in network.notices[0]
    source, network = read(nn.LSTMCell(4, 3), "input=1x4", carry_state="all")
    assert list(pairs(network)) == ["lstm_h", "lstm_c"]
    assert_same_on_noise(source, network)


def test_a_loop_from_zeros_does_not_carry_its_first_step():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(4, 3)

        def forward(self, x):
            return self.cell(x[1], self.cell(x[0], x.new_zeros(1, 3)))

    source, network = read(Loop(), "x=2x1x4")
    assert not network.states
    assert "starts afresh" in source.notices[0]
    assert_same_on_noise(source, network)


def test_a_projected_lstm_streams():
    class Projected(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 5, num_layers=2, proj_size=2, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0]

    source, network = read(Projected(), "x=1x2x4")
    assert network.streamable
    x, carried, results = noise(1, 8, 4), {}, []
    for part in np.split(x, 4, 1):
        outputs = run_network(network, {"x": part, **carried})
        carried = {name: outputs[output] for name, output in pairs(network).items()}
        results.append(outputs["output"])
    assert_close({"output": np.concatenate(results, 1)}, source.run_original({"x": x}))


@pytest.mark.parametrize("directions", [1, 2])
def test_a_projected_lstm_starts_from_a_given_state(directions):
    module = nn.LSTM(4, 5, proj_size=2, bidirectional=directions == 2, bias=directions == 1)
    source, network = read(
        module, "input=3x2x4", f"hx_0={directions}x2x2", f"hx_1={directions}x2x5"
    )
    assert pairs(network) == {"hx_0": "hx_0_out", "hx_1": "hx_1_out"}
    assert_same_on_noise(source, network)

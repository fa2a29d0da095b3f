"""Exporting an `nn.Module`: the names of its tensors, its results, and leaving it unchanged."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from support.graphs import assert_close, noise, operators, run, run_network
from torch import nn

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.frontend import load_model
from glowbridge.normalize import normalize
from glowbridge.options import InputShape, ModelOptions

Result = namedtuple("Result", ["score", "hx"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Language(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.embed, self.recurrent, self.head = nn.Embedding(9, 4), recurrent, nn.Linear(5, 9)

    def forward(self, tokens):
        return self.head(self.recurrent(self.embed(tokens))[0])


class Restless(nn.Module):
    """Everything that running a module can disturb."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.frozen = nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4).eval()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.frozen(self.drop(self.norm(x))) * self.calls


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize(
    ("kind", "options", "states"),
    [
        (
            nn.LSTM,
            {"batch_first": True, "num_layers": 2},
            ["lstm_h", "lstm_c", "lstm1_h", "lstm1_c"],
        ),
        (nn.GRU, {"bias": False}, ["gru_h"]),
        (
            nn.RNN,
            {"batch_first": True, "num_layers": 2, "nonlinearity": "relu"},
            ["rnn_h", "rnn1_h"],
        ),
    ],
)
def test_steps_equal_the_modules_long_run(kind, options, states):
    shapes = {"tokens": InputShape((1, 1), "int64")}
    source = load_model(Language(kind(4, 5, **options)), None, ModelOptions(shapes))
    network = normalize(source.proto, ModelOptions(shapes))
    axis = int(options.get("batch_first", False))
    assert [state.input for state in network.states] == states
    assert network.stream_axes == {"tokens": axis, "output": axis}
    assert network.states[0].lifted_from == f"recurrent/{kind.__name__}"

    tokens = np.expand_dims(np.random.default_rng(0).integers(9, size=12), 1 - axis)
    carried, results = {}, []
    for token in np.split(tokens, 12, axis):
        outputs = run_network(network, {"tokens": token, **carried})
        carried = {state.input: outputs[state.output] for state in network.states}
        results.append(outputs["output"])
    assert_close({"output": np.concatenate(results, axis)}, source.run_original({"tokens": tokens}))


def test_a_bidirectional_rnn_stays_one_node():
    module = nn.RNN(4, 3, num_layers=2, bidirectional=True, bias=False)
    source = load_model(module, (noise(5, 2, 4), noise(4, 2, 3)), ModelOptions())
    network = normalize(source.proto, ModelOptions())
    assert operators(network).count("RNN") == 2
    assert names(network.model.graph.outputs) == ["output_0", "output_1"]
    assert_close(run_network(network, dict(source.examples)), source.run_original(source.examples))


def test_nested_tensors_are_named_and_their_state_is_paired():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 3)

        def forward(self, x, hx, gain=1.0, spare=None):
            y, hx = self.lstm(x, hx)
            first, _ = y.chunk(2, -1)
            return Result(first * gain, hx)

    zeros = torch.zeros(1, 1, 3)
    examples = {"x": noise(2, 1, 4), "hx": (zeros, zeros), "gain": 2.0, "spare": noise(7)}
    source = load_model(Cell(), examples, ModelOptions())
    assert names(source.proto.graph.input) == ["x", "hx_0", "hx_1", "spare"]
    assert names(source.proto.graph.output) == ["score", "hx_0_out", "hx_1_out"]
    network = normalize(source.proto, ModelOptions())
    assert [(s.input, s.output) for s in network.states] == [
        ("hx_0", "hx_0_out"),
        ("hx_1", "hx_1_out"),
    ]
    feeds = {**source.examples, "hx_0": noise(1, 1, 3), "hx_1": noise(1, 1, 3, seed=1)}
    assert_close(run_network(network, feeds), source.run_original(feeds))


def test_outputs_that_repeat_an_input_or_each_other():
    class Echo(nn.Module):
        def forward(self, x):
            y = x.neg()
            return {"x": x, "neg": y, "again": y}

    source = load_model(Echo(), noise(3), ModelOptions())
    assert names(source.proto.graph.output) == ["x_out", "neg", "again"]
    assert_close(run(source.proto, source.examples), source.run_original(source.examples))


def test_positions_computed_from_the_length_are_not_streamable():
    class Positional(Language):
        def forward(self, tokens):
            x = self.embed(tokens) + self.embed(torch.arange(tokens.shape[1]))
            return self.recurrent(x)[0]

    module = Positional(nn.GRU(4, 5, batch_first=True))
    source = load_model(module, torch.zeros(1, 1, dtype=torch.int64), ModelOptions())
    assert not normalize(source.proto, ModelOptions()).streamable


def test_the_module_is_left_as_it_was_and_the_export_is_quiet_and_repeatable(capfd):
    module, x = Restless(), noise(2, 4)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    modes = [part.training for part in module.modules()]
    generator = torch.get_rng_state()

    first, second = (load_model(module, x, ModelOptions()) for _ in range(2))
    assert_close(
        run(first.proto, {"x": x, "calls": np.zeros((), "f")}), first.run_original({"x": x})
    )

    assert [part.training for part in module.modules()] == modes
    assert all(torch.equal(tensors[name], tensor) for name, tensor in module.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator)
    assert first.proto.SerializeToString() == second.proto.SerializeToString()
    assert b".py" not in first.proto.SerializeToString()
    assert names(first.proto.graph.input) == ["x", "calls"]
    assert capfd.readouterr() == ("", "")


def test_a_transformer_encoder_computes_its_padded_positions_as_in_training():
    class Encoder(Language):
        def forward(self, tokens):
            return self.recurrent(self.embed(tokens), src_key_padding_mask=tokens == 0)

    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    module, tokens = Encoder(nn.TransformerEncoder(layer, 1)), np.int64([[3, 5, 0, 0]])
    source = load_model(module, None, ModelOptions({"tokens": InputShape((1, 4), "int64")}))
    expected = {"output": module(torch.from_numpy(tokens)).detach().numpy()}
    assert_close(source.run_original({"tokens": tokens}), expected)
    assert_close(run(source.proto, {"tokens": tokens}), expected)
    assert torch.backends.mha.get_fastpath_enabled()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "examples", "error", "message"),
    [
        (nn.Linear(4, 4), None, UsageError, r"needs example inputs.*forward\(input\)"),
        (nn.Linear(4, 4), {"x": noise(4)}, UsageError, r"don't fit forward\(input\)"),
        (nn.Linear(4, 4), noise(5), ModelError, "Linear fails on its example inputs"),
        (nn.LazyLinear(4), noise(5), ModelError, "lazy"),
        (Branching(), noise(4), ModelError, "can't export Branching"),
    ],
)
def test_failures_are_one_line(module, examples, error, message):
    with pytest.raises(error, match=message) as caught:
        load_model(module, examples, ModelOptions())
    assert "\n" not in str(caught.value)

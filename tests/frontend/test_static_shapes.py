"""PyTorch code whose exported shapes would depend on the data: masks, packed sequences, istft."""

import numpy as np
import pytest
import torch
from support.graphs import assert_close, noise, operators, run_network
from torch import nn
from torch.nn.utils import rnn

import glowbridge
from glowbridge.core.errors import ModelError
from glowbridge.frontend import load_model
from glowbridge.normalize import normalize
from glowbridge.options import InputShape, ModelOptions

TEXT = {"tokens": InputShape((3, 5), "int64"), "lengths": InputShape((3,), "int64")}
TOKENS = np.random.default_rng(0).integers(1, 9, (3, 5))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(module, *calls, shapes=None):
    """Compares the normalized export with the module on each call, and returns the network."""
    options = ModelOptions(shapes or {})
    source = load_model(module, None if shapes else calls[0], options)
    network = normalize(source.proto, options)
    for feeds in calls:
        with torch.no_grad():
            results = module.eval()(**{name: torch.tensor(x) for name, x in feeds.items()})
        assert_close(run_network(network, feeds), {k: x.numpy() for k, x in results.items()})
    return network


class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.words = nn.Linear(4, 4), nn.Embedding(3, 4)
        self.register_buffer("fixed", torch.tensor([True, False, True]))

    def forward(self, x, ids):
        names = ("select", "number", "twice", "add", "rows", "columns", "lookup", "view", "fixed")
        y = {name: x.clone() for name in names}
        small, rows, columns = x.abs() < 0.5, x[:, 0] > 0, x[0] > 0
        y["select"][small] = x[small] ** 2
        y["number"][~small] = 7
        y["twice"][x > 0] = torch.log(x[x > 0]) * x[x > 0]
        y["add"][small] += 1
        y["rows"][rows] = self.mix(x[rows]).softmax(-1) + self.mix.bias
        y["columns"][:, columns] = x[:, columns] * x[:, :1]
        y["lookup"][ids >= 0] = self.words(ids[ids >= 0])
        y["view"][rows, 1] = x[rows, 2]
        y["fixed"][self.fixed] = x[self.fixed].flip(0)
        y["where"], places = x.clone(), torch.where(small)
        y["where"][places] = -x[small.nonzero(as_tuple=True)]
        y["quotient"] = torch.zeros_like(ids)
        y["quotient"][ids != 0] = (ids + 7)[ids != 0] // ids[ids != 0]
        y["scatter"] = x.masked_scatter(rows[:, None], x.flip(0) * 2)
        y["sum"], y["mean"] = x.masked_select(small).sum(), x[ids < 3].exp().mean()
        return y


def test_indexing_by_a_mask_becomes_a_select():
    ids = np.int64([0, -1, 2])
    calls = [{"x": noise(3, 4, seed=seed), "ids": np.roll(ids, seed)} for seed in range(4)]
    calls += [{"x": np.full((3, 4), value, "f"), "ids": ids} for value in (-2, 0.25)]
    assert "Where" in operators(check(Masks(), *calls))


@pytest.mark.slow
@pytest.mark.parametrize("compute", [lambda x: x[x > 0].cumsum(0), lambda x: x[x > 0].softmax(0)])
def test_rows_that_move_or_mix_are_not_taken_for_a_select(compute):
    class Mixing(nn.Module):
        def forward(self, x):
            y = x.clone()
            y[x > 0] = compute(x)
            return {"y": y}

    calls = [{"x": np.float32(x)} for x in ([1, 2, -1, -2], [3, -1, 2, 1])]
    assert "NonZero" in operators(check(Mixing(), *calls))


class Reader(nn.Module):
    def __init__(self, layer, finish, enforce_sorted=False):
        super().__init__()
        self.words, self.layer = nn.Embedding(9, 3), layer
        self.finish, self.enforce_sorted = finish, enforce_sorted

    def forward(self, tokens, lengths):
        x = self.words(tokens)
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), True, self.enforce_sorted)
        return self.finish(*self.layer(packed))


def everything(packed, state):
    packed = packed._replace(data=packed.data.relu())
    padded, lengths = rnn.pad_packed_sequence(packed, padding_value=-1, total_length=6)
    return {"padded": padded, "count": lengths, "last": torch.cat(tuple(state), -1)}


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 2, num_layers=2, bidirectional=True),
        pytest.param(nn.LSTM(3, 4, proj_size=2), marks=pytest.mark.slow),
        pytest.param(nn.RNN(3, 2, bias=False, nonlinearity="relu"), marks=pytest.mark.slow),
    ],
)
def test_packed_sequences_end_at_their_own_lengths(layer):
    calls = [{"tokens": TOKENS, "lengths": np.int64(n)} for n in ([2, 5, 3], [1, 1, 4], [3, 2, 3])]
    assert not check(Reader(layer, everything), *calls, shapes=TEXT).states


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tolist", "numpy"])
def test_lengths_that_pass_through_python(method):
    class Older(Reader):
        def forward(self, tokens, lengths):
            numbers = getattr(lengths, method)()
            packed = rnn.pack_padded_sequence(self.words(tokens), numbers, True, False)
            return {"last": self.layer(packed)[1]}

    calls = [{"tokens": TOKENS, "lengths": np.int64(n)} for n in ([2, 5, 3], [1, 1, 4])]
    check(Older(nn.GRU(3, 2), None), *calls)


@pytest.mark.slow
def test_a_bundle_pads_to_the_full_length_and_verifies_with_sorted_lengths(caplog):
    def finish(packed, state):
        padded, _ = rnn.pad_packed_sequence(packed, batch_first=True)
        return {"padded": padded, "total": padded.sum(1), "last": state[-1]}

    module, lengths = Reader(nn.GRU(3, 2), finish, enforce_sorted=True), np.int64([4, 2, 1])
    bundle = glowbridge.compile(module, (TOKENS, lengths), pybind=False)
    expected = module(torch.tensor(TOKENS), torch.tensor(lengths))
    expected["padded"] = nn.functional.pad(expected["padded"], (0, 0, 0, 1))
    actual = bundle.run({"tokens": TOKENS, "lengths": lengths})
    assert_close(actual, {name: x.detach().numpy() for name, x in expected.items()})
    assert "output 'padded' is padded to the full length" in caplog.text


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y, _: rnn.pad_packed_sequence(y)[0].mean(0), r"shapes.py:\d+ .* total_length="),
        (lambda y, _: rnn.pad_packed_sequence(y)[0][-1], "depends on how far"),
        (lambda y, _: y.data.mean(0), r"shapes.py:\d+ calls mean on a part of a PackedSequence"),
        (lambda y, _: y, "returns a PackedSequence"),
    ],
)
def test_results_that_padding_would_change_are_refused(finish, message):
    with pytest.raises(ModelError, match=message):
        load_model(Reader(nn.GRU(3, 2), finish), (TOKENS, np.int64([5, 5, 5])), ModelOptions())


class Resynthesis(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases, self.gains = cases, nn.Parameter(torch.rand(16, 1) + 0.5)

    def forward(self, x):
        y = {}
        for name, case in self.cases.items():
            forward = {k: v for k, v in case.items() if k not in ("length", "return_complex")}
            bins = torch.stft(x[0] if name == "unbatched" else x, return_complex=True, **forward)
            signal = torch.istft(bins * self.gains[: bins.shape[-2]], **case)
            y[name] = torch.view_as_real(signal) if signal.is_complex() else signal
        return y


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "cases",
    [
        {"usual": {"n_fft": 16, "window": torch.hann_window(16), "length": 61}},
        pytest.param(
            {
                "unbatched": {"n_fft": 16, "hop_length": 5, "normalized": True},
                "odd": {"n_fft": 15, "win_length": 10, "window": torch.hamming_window(10)},
                "longer": {"n_fft": 16, "center": False, "length": 70},
                "twosided": {"n_fft": 16, "onesided": False},
                "complex": {"n_fft": 16, "onesided": False, "return_complex": True},
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_istft(cases):
    check(Resynthesis(cases), {"x": noise(2, 64)})

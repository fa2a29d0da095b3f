"""PyTorch models whose `--shape` names a dimension, compared with eager mode at several lengths."""

import pytest
import torch
from support.graphs import assert_close, noise, run_network
from support.open_shapes import check_at_all_lengths
from torch import nn

from glowbridge.core.errors import ModelError
from glowbridge.core.progress import silent
from glowbridge.options import parse_model_options
from glowbridge.pipeline.model_loader import load_and_normalize


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(40, 8))
        self.conv = nn.Conv1d(8, 8, 3, stride=2, padding=1)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.rnn = nn.RNN(8, 4, batch_first=True)

    def forward(self, x):
        x = self.conv((x + self.positions[: x.shape[1]]).transpose(1, 2)).transpose(1, 2)
        x = self.rnn(self.lstm(self.attention(x))[0])[0]
        return x, x[:, -1] / x.shape[1]


class Head(nn.Module):
    def forward(self, x):
        return x.flatten(1).softmax(1).reshape(1, x.shape[1], 2, 4)[:, ::2].mean(2)


class Branching(nn.Module):
    def forward(self, x):
        return x.cos() if x.shape[1] > 9 else x.sin()


def load(model, examples=None):
    options = parse_model_options(shape="x=1,seq,8", dim="seq=1..20", no_state=True)
    return load_and_normalize(model, examples, options, silent)


def assert_like_eager(loaded, module):
    check_at_all_lengths(loaded.source.proto, loaded.network)
    for length in (1, 2, 7, 20):
        x = noise(1, length, 8)
        expected = torch.utils._pytree.tree_leaves(module.eval()(torch.from_numpy(x)))
        actual = run_network(loaded.network, {"x": x})
        assert_close(actual, dict(zip(actual, (y.detach().numpy() for y in expected), strict=True)))


def test_a_module_keeps_its_length_open():
    torch.manual_seed(0)
    module = Tagger()
    assert_like_eager(load(module, torch.zeros(1, 1, 8)), module)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["script", "program"])
def test_a_saved_model_keeps_its_length_open(kind, tmp_path):
    example, path = (torch.zeros(1, 5, 8),), tmp_path / "head.pt2"
    if kind == "script":
        torch.jit.trace(Head(), example).save(path := path.with_suffix(".pt"))
    else:
        shapes = ({1: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(Head(), example, dynamic_shapes=shapes), path)
    assert_like_eager(load(path), Head())


def test_a_branch_on_the_length_is_refused():
    with pytest.raises(ModelError, match=r"does at seq=20.* at seq=1\. Pass --dim seq=10\.\.20"):
        load(Branching())

"""Errors in a PyTorch model name the user's line, and give only a remedy that applies."""

import inspect
import json

import pytest
import torch
from torch import nn

import glowbridge
from glowbridge.core.errors import ModelError
from glowbridge.frontend import load_model
from glowbridge.options import InputShape, ModelOptions


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Looping(nn.Module):
    def forward(self, x):
        while x.sum() > 1:
            x = x / 2
        return x


class Lacking(nn.Module):
    def forward(self, x):
        return torch.special.bessel_y0(x)


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.tensor(x.numpy() * 2)


class Misshapen(nn.Module):
    def forward(self, x):
        return x.reshape(7)


class Lookup(nn.Module):
    def forward(self, x):
        return nn.functional.embedding(x, torch.ones(3, 2))


class Selecting(nn.Module):
    def forward(self, x):
        return torch.arange(x.sum().long())


def first_line(kind):
    return f"test_pytorch_errors.py:{inspect.getsourcelines(kind.forward)[1] + 1}"


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        (Branching, "choose with torch.where"),
        (Looping, "keep finished results with torch.where"),
        pytest.param(
            Lacking,
            "aten.special_bessel_y0. Write it with simpler operators",
            marks=pytest.mark.slow,
        ),
        (ThroughNumpy, "not supported for tensor subclasses."),
        (Misshapen, "invalid for input of size 4"),
        (Lookup, "as in NAME=1x16:int64"),
    ],
)
def test_a_failed_call_or_export(kind, ending):
    with pytest.raises(ModelError, match=first_line(kind)) as caught:
        load_model(kind(), None, ModelOptions({"x": InputShape((4,))}))
    assert str(caught.value).endswith(ending)


def test_a_layer_that_a_later_stage_refuses():
    with pytest.raises(ModelError, match=rf"\(Range\) at \S*{first_line(Selecting)}: "):
        glowbridge.compile(nn.Sequential(nn.ReLU(), Selecting()), torch.ones(4))


@pytest.mark.slow
def test_source_lines_stay_out_of_the_bundle(tmp_path):
    example = torch.ones(7, 1)
    assert load_model(Misshapen(), example, ModelOptions()).source_lines
    glowbridge.compile(Misshapen(), example, tmp_path, no_verify=True)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if b"test_pytorch_errors" in path.read_bytes()]


@pytest.mark.slow
def test_a_decoder_that_loops_inside_forward(tmp_path):
    class Greedy(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(4, 3), nn.Linear(3, 4)

        def forward(self, context):
            token = torch.zeros(1, dtype=torch.int64)
            for _ in range(2):
                scores = self.head(self.words(token) + context)
                token = scores.topk(1)[1].squeeze(-1)
            return scores

    words = tmp_path / "words.json"
    words.write_text(json.dumps(["<unk>", "good", "bad", "film"]))
    with pytest.raises(ModelError, match=r"picks each token itself.*one step of its loop"):
        glowbridge.compile(Greedy(), torch.ones(1, 3), tokenizer=words)

"""A bundle gives PyTorch's values for extreme operands and for fully masked rows of attention."""

import numpy as np
import pytest
import torch
from support.exporters import WAYS, compiled, run
from torch import nn
from torch.nn import functional as F

import glowbridge

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


class Calls(nn.Module):
    """Calls each function on the same inputs, so that one bundle tests them all."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x, y):
        return tuple(function(x, y) for function in self.functions.values())


def cross_entropy(x, y, **settings):
    return F.binary_cross_entropy_with_logits(x.clamp(-1e4, 1e4), (y > 1).to(x.dtype), **settings)


# Each function has its absolute tolerance, which is zero unless PyTorch itself cancels there.
EXTREME = {
    "log1p": (lambda x, y: x.log1p(), 0),
    "log1p of integers": (lambda x, y: (x > 0).long().log1p(), 0),
    "expm1": (lambda x, y: x.expm1(), 0),
    "logsigmoid": (lambda x, y: F.logsigmoid(x), 0),
    "softplus": (lambda x, y: F.softplus(x, 2, 4), 0),
    "celu": (lambda x, y: F.celu(x, 2), 0),
    "erfc": (lambda x, y: x.erfc(), 0),
    "erfcx": (lambda x, y: torch.special.erfcx(x), 0),
    "hypot": (torch.hypot, 0),
    "logaddexp": (torch.logaddexp, 2e-7),
    "logaddexp2": (torch.logaddexp2, 2e-7),
    "logsumexp": (lambda x, y: torch.stack([x, y]).logsumexp(0), 2e-7),
    "cross entropy": (lambda x, y: cross_entropy(x, y, reduction="none"), 1e-6),
    "its mean": (lambda x, y: cross_entropy(x, y, pos_weight=y.sigmoid()), 0),
    "its sum": (lambda x, y: cross_entropy(x, y, weight=y.sigmoid(), reduction="sum"), 0),
    "cosine": (lambda x, y: F.cosine_similarity(x.tanh(), y[:1].tanh() * 1e-7), 1e-6),
}
NOT_IN_TORCHSCRIPT = {
    "logcumsumexp": (lambda x, y: y.logcumsumexp(-1), 2e-7),
    "log_ndtr": (lambda x, y: torch.special.log_ndtr(x.clamp(-1e10, 9)), 0),
}


@pytest.mark.parametrize("way", WAYS)
def test_large_tiny_and_negative_operands(way, tmp_path):
    cases = EXTREME if way == "script" else EXTREME | NOT_IN_TORCHSCRIPT
    module = Calls({name: function for name, (function, _) in cases.items()})
    sizes = torch.tensor([1e-30, 1e-6, 1e-3, 0.3, 0.6, 0.9999, 1, 2.5, 5, 30, 120, 1e25, np.inf])
    values = torch.cat([-sizes.flip(0), torch.zeros(1), sizes])
    x, y = (grid.clone() for grid in torch.meshgrid(values, values, indexing="ij"))
    bundle = compiled(module, (x.tanh(), y.tanh()), way, tmp_path, verify=False)
    for name, actual, expected in zip(cases, run(bundle, x, y), module(x, y), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, cases[name][1], err_msg=name)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask)


@pytest.mark.parametrize("way", WAYS)
def test_a_fully_masked_row_of_attention_is_zero(way, tmp_path):
    module = Calls(
        {
            "bool": attend,
            "float": lambda x, y: attend(2 * x, torch.where(y, 0.5, -torch.inf)),
            "finite": lambda x, y: attend(-x, torch.where(y, 0.0, torch.finfo().min)),
            "constant": lambda x, y: attend(x + 1, torch.ones(5, 5).tril(-1) > 0),
        }
    )
    x = torch.randn(1, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(5, 5, dtype=torch.bool).triu(2)
    bundle = compiled(module, (x, torch.ones_like(mask)), way, tmp_path)
    for name, actual, expected in zip(
        module.functions, run(bundle, x, mask), module(x, mask), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6, err_msg=name)
    assert sum("attention" in call.kernel for call in bundle.manifest.plan.calls) == 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layers = nn.Embedding(8, 4), nn.Transformer(4, 2, 1, 1, 8)

    def forward(self, tokens):
        x, future = self.words(tokens), torch.ones(4, 4, dtype=torch.bool).triu(1)
        return self.layers(x, x, future, future, src_key_padding_mask=tokens.T == 0)


@pytest.mark.slow
def test_a_transformer_takes_causal_masks_without_a_hint_and_any_padding():
    torch.manual_seed(0)
    module = Transformer().eval()
    bundle = glowbridge.compile(module, torch.ones(4, 3, dtype=torch.long))
    tokens = torch.tensor([[0, 0, 0, 0], [0, 0, 3, 4], [5, 6, 0, 0]]).T
    expected = module(tokens).detach()
    assert expected.isfinite().all()
    np.testing.assert_allclose(run(bundle, tokens)[0], expected, atol=1e-4)

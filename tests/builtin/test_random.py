"""Random operators: their distributions, their seeds, and that verification really checks them."""

import math

import numpy as np
import pytest
import torch
from support.backend import Net
from support.graphs import parse

import glowbridge
from glowbridge.graph import noise
from glowbridge.normalize import random_operators

SHAPE = (3, 100, 200)
LAYERS = """g (float[2, 5] x, bool flag) => (float[] a, float[] b, double[] c, float[] d) {
    unused = RandomUniformLike(x)
    drawn = RandomNormalLike<mean = 1.0, scale = 3.0>(x)
    a = Add(x, drawn)
    odds = Sigmoid(x)
    b = Bernoulli(odds)
    c = RandomUniform<shape = [4], low = -2.0, high = 5.0, dtype = 11, seed = 3.0>()
    d = If(flag) <
        then_branch = t () => (float[] yt) { yt = RandomNormal<shape = [2, 5]>() },
        else_branch = e () => (float[] ye) { ye = Neg(x) }
    >
}"""


@pytest.fixture(scope="module")
def drawing():
    net = Net()
    odds = net.feed(np.full(SHAPE, 0.2, np.float32))
    names = {
        "normal": net.node("RandomNormal", shape=SHAPE, mean=2.0, scale=0.5),
        "uniform": net.node("RandomUniformLike", odds, low=-1.0, high=3.0),
        "coin": net.node("Bernoulli", odds),
        "other": net.node("RandomNormalLike", odds),
        **{f"own{i}": net.node("RandomNormal", shape=[9], seed=i // 2 * 1.0) for i in range(3)},
    }
    bundle = net.bundle()

    def draw(**seed):
        outputs = bundle.run(net.feeds, **seed)
        return {key: outputs[name] for key, name in names.items()}

    return draw


def distance(values, cdf):
    """The Kolmogorov-Smirnov statistic, which chance takes past 2 once in 1,500 trials."""
    ordered = np.sort(values, None)
    expected = np.vectorize(cdf)(ordered)
    return np.abs(expected - np.arange(ordered.size) / ordered.size).max() * ordered.size**0.5


def test_distributions(drawing):
    drawn = drawing(seed=1)
    assert distance(drawn["normal"], lambda x: (1 + math.erf((x - 2) / 0.5 / 2**0.5)) / 2) < 2
    assert distance(drawn["uniform"], lambda x: (x + 1) / 4) < 2
    assert set(np.unique(drawn["coin"])) == {0, 1}
    assert drawn["coin"].mean() == pytest.approx(0.2, abs=0.007)


def test_neighbours_layers_and_seeds_are_uncorrelated(drawing):
    drawn = drawing(seed=1)
    x = drawn["normal"]
    others = [drawn["other"], drawn["uniform"], *(np.roll(x, 1, axis) for axis in range(3))]
    others += [drawing(seed=seed)["normal"] for seed in (2, 1 + 2**32, -1)]
    for other in others:
        assert abs(np.corrcoef(x.ravel(), other.ravel())[0, 1]) < 4 / x.size**0.5


def test_a_seed_repeats_its_values_and_stays_until_it_is_set_again(drawing):
    first, _, again, left_out = drawing(seed=7), drawing(seed=8), drawing(seed=7), drawing()
    np.testing.assert_equal(again, first)
    np.testing.assert_equal(left_out, first)
    assert (first["own0"] == first["own1"]).all() and (first["own0"] != first["own2"]).all()


def test_the_generator_is_split_mix_64():
    """These are its published first outputs for the seed 1234567."""
    found = noise._split_mix(np.array([1234567], np.uint64), np.arange(2, dtype=np.uint64))
    assert found.tolist() == [6457827717110365317, 3203168211198807973]


def test_verification_compares_the_noise(tmp_path, monkeypatch):
    assert glowbridge.compile(parse(LAYERS), output=tmp_path / "right").manifest.seed == "seed"
    monkeypatch.setattr(random_operators, "INCREMENT", 12345)
    with pytest.raises(glowbridge.VerificationError):
        glowbridge.compile(parse(LAYERS), output=tmp_path / "wrong")


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(4, 3)

    def forward(self, x):
        torch.rand(2)  # An unused draw must not shift the others.
        y = self.gru(x + torch.randn_like(x))[0] + torch.rand(3) * torch.bernoulli(
            x[..., :3].sigmoid()
        )
        return y, torch.randn(5) + torch.empty(5).uniform_(1, 2) + torch.randint(
            2, 9, (5,)
        ) + torch.normal(x[0, 0, :1], 2.0)


@pytest.mark.slow
def test_a_stateful_module_draws_new_noise_in_each_step(tmp_path):
    x = torch.zeros(1, 1, 4)
    bundle = glowbridge.compile(Noisy(), (x,), output=tmp_path, carry_state="all")
    name = bundle.manifest.outputs[1].name

    def steps():
        bundle.reset()
        return [bundle.step(x=x.numpy(), seed=3)[name] for _ in range(3)]

    first = steps()
    assert len(np.unique(first)) == 15
    np.testing.assert_equal(steps(), first)


@pytest.mark.slow
def test_values_do_not_depend_on_the_bound_of_a_length(tmp_path):
    model = parse("g (float[2, n, 3] x) => (float[] y) { y = RandomNormalLike(x) }")
    fixed, bounded = (
        glowbridge.compile(model, output=tmp_path / str(at), dim=dim)
        for at, dim in enumerate(["n=5", "n=1..9"])
    )
    x = np.zeros((2, 5, 3), np.float32)
    np.testing.assert_allclose(bounded.run(x=x, seed=4)["y"], fixed.run(x=x, seed=4)["y"], 1e-6)

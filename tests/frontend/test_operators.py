"""Where ONNX or an exporter departs from PyTorch, a bundle gives PyTorch's value or an error."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.exporters import WAYS, compiled, run
from torch import nn
from torch.nn import functional as F

import glowbridge
from glowbridge import pipeline
from glowbridge.core.errors import InputError
from glowbridge.frontend import load_model
from glowbridge.options import ModelOptions

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


class Each(nn.Module):
    """Gives each function a row of `rows` of its own, so that one bundle tests them all."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x, rows):
        return tuple(function(x, rows[n]) for n, function in enumerate(self.functions.values()))


INDEXING = {
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(-1, i),
    "scatter": lambda x, i: x.scatter(0, i[:, None], x[:2, :1]),
    "scatter of a number": lambda x, i: x.clone().scatter_(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x[:2, :1]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x[:2, :1], "amax"),
    "index_add": lambda x, i: x.index_add(-1, i, x[:, :2], alpha=2),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i, reduction="none"),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    # These count from the end.
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x[i.flip(0) * 0 + 1, i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
}


def assert_follows_pytorch(bundle, module, x, rows, values):
    """For each function in turn, on each value."""
    for place, name in enumerate(module.functions):
        for value in values:
            changed = rows.clone()
            changed[place, 1] = value
            try:
                expected = module(x, changed)[place].numpy()
            except (RuntimeError, IndexError):
                with pytest.raises(InputError):
                    pytest.fail(f"{name} gives {run(bundle, x, changed)[place]} for {value}")
            else:
                actual = run(bundle, x, changed)[place]
                np.testing.assert_allclose(actual, expected, 1e-6, 1e-6, err_msg=name, strict=True)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_indices(way, tmp_path):
    module, x = Each(INDEXING), torch.arange(16.0).reshape(4, 4).sin()
    rows = torch.tensor([1, 2]).repeat(len(INDEXING), 1)
    bundle = compiled(module, (x, rows), way, tmp_path)
    assert_follows_pytorch(bundle, module, x, rows, [0, 1, 3, 4, -1, -4, -5, -100, 2**32, -(2**40)])
    assert pipeline.verify_existing_bundle(bundle.path).status == "passed"


def bags(mode, **settings):
    def function(x, row):
        weights = x.flatten()[:5] if mode == "sum" else None
        offsets = torch.stack([row[0] * 0, row[0], row[0], row[0] * 0 + 5])
        return F.embedding_bag(
            row[1:], x, offsets, mode=mode, per_sample_weights=weights, **settings
        )

    return function


@pytest.mark.parametrize("way", ["module", pytest.param("program", marks=pytest.mark.slow)])
def test_bags_with_offsets_and_padding(way, tmp_path):
    settings = [{}, {"include_last_offset": True, "padding_idx": 2}]
    forms = [(mode, given) for mode in ("sum", "mean", "max") for given in settings]
    module = Each({str(form): bags(form[0], **form[1]) for form in forms})
    x, rows = -torch.arange(12.0).reshape(4, 3), torch.tensor([2, 0, 2, 3, 2, 1]).repeat(6, 1)
    bundle = compiled(module, (x, rows), way, tmp_path, verify=False)
    assert_follows_pytorch(bundle, module, x, rows, [0, 2, -1, 4])


DIVIDING = {
    "floor_divide": lambda x, y: x // y,
    "floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "remainder": lambda x, y: x % y,
    "fmod": lambda x, y: torch.fmod(x, y),
    "of a number": lambda x, y: 7 // y + 7 % y,
    "by a number": lambda x, y: x // -3 + x % 5 + y,
    "by a float": lambda x, y: (x % 7).float() // 0.5 + y,
    "true": lambda x, y: torch.div(x, y, rounding_mode=None),
    "of a shape": lambda x, y: x[: -(-x.shape[0] // 4)].reshape(x.shape[0] // 3, -1) + y,
}


@pytest.mark.parametrize("way", WAYS)
def test_integer_division(way, tmp_path):
    module, x = Each(DIVIDING), torch.tensor([7, -7, 0, 6, 2**40 + 1, -(2**40) - 1])[:, None]
    rows = torch.tensor([2, 3]).repeat(len(DIVIDING), 1)
    bundle = compiled(module, (x, rows), way, tmp_path)
    assert_follows_pytorch(bundle, module, x, rows, [0, 1, -1, -2, 3, 2**40])
    exact = [run(bundle, x, rows)[place] == module(x, rows)[place].numpy() for place in range(7)]
    assert all(map(np.all, exact))


FLOATS = {
    **{name: DIVIDING[name] for name in ("floor_divide", "floor", "trunc", "remainder", "fmod")},
    "clamp(min)": lambda x, y: x.clamp(min=0),
    "clamp(max)": lambda x, y: x.clamp(max=1),
    "clamp of mixed types": lambda x, y: (
        x.clamp(0.5, 2) + x.clip(-1, 0.5) + x.clone().clamp_(0, 0.5)
    ),
    "clamp_min": lambda x, y: x.clamp_min(-1.5),
    "clamp_max": lambda x, y: (x + x).clamp_max(0.5),
    "clamp by tensors": lambda x, y: x.clamp(max=y.abs() + 1),
}


@pytest.mark.parametrize("way", WAYS)
def test_special_floats(way, tmp_path):
    values = torch.tensor([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.1, -0.1, 2, -2, 1e9, -7.5])
    module, x, rows = Each(FLOATS), values[:, None], values.repeat(len(FLOATS), 1)
    examples = torch.ones_like(x), torch.ones_like(rows)
    bundle = compiled(module, examples, way, tmp_path)
    for name, actual, expected in zip(FLOATS, run(bundle, x, rows), module(x, rows), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy(), name)
        is_zero = (actual == 0) & ("clamp" not in name)
        np.testing.assert_array_equal(
            np.signbit(actual)[is_zero], expected.signbit()[is_zero], name
        )


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        ao = torch.ao.quantization
        self.words = nn.Embedding(5, 4)
        self.head = nn.Sequential(ao.QuantStub(), nn.Linear(4, 3), ao.DeQuantStub())

    def forward(self, tokens):
        return self.head(self.words(tokens))


def converted(module):
    ao = torch.ao.quantization
    module.head.qconfig = ao.default_qconfig
    (module := ao.prepare(module.eval()))(torch.arange(5))
    return ao.convert(module)


@pytest.mark.parametrize(
    ("prepare", "flags"),
    [
        (torch.jit.script, {}),
        (converted, {}),
        (nn.Module.eval, {"quantize": "weights"}),
        (nn.Module.eval, {"quantize": "int8", "calibration": {"tokens": np.arange(90) % 5}}),
    ],
)
def test_a_negative_token(prepare, flags):
    torch.manual_seed(0)
    bundle = glowbridge.compile(prepare(Tokens()), torch.tensor([1]), **flags)
    with pytest.raises(InputError, match=r"'tokens' holds -1 .* takes only 0 to 4"):
        bundle.run(tokens=[-1])


def test_the_kept_export_refuses_the_computed_indices_that_pytorch_does(tmp_path):
    """Otherwise ONNX Runtime would give a number there, and the bundle's error would be a fault."""
    functions = {"shifted": lambda x, i: x.index_select(0, (i[:1] > -1).long() * 2 - 1)}
    examples = torch.ones(4, 4), torch.ones(1, 2)
    bundle = compiled(Each(functions), examples, "module", tmp_path)
    assert pipeline.verify_existing_bundle(bundle.path).status == "passed"
    with pytest.raises(InputError, match="out of range"):
        run(bundle, examples[0], -2 * examples[1])


@pytest.mark.parametrize("way", WAYS)
def test_atan2_has_pytorchs_value_on_the_axes(tmp_path, way):
    class Angle(nn.Module):
        def forward(self, y, x):
            return torch.atan2(y, x)

    values = torch.tensor([0.0, -0.0, 1.0, -2.0, torch.inf, -torch.inf, torch.nan])
    y, x = (grid.flatten() for grid in torch.meshgrid(values, values, indexing="ij"))
    bundle = compiled(Angle(), (torch.randn(49), torch.randn(49)), way, tmp_path)
    np.testing.assert_allclose(run(bundle, y, x)[0], torch.atan2(y, x), atol=1e-6)


def test_the_phase_of_a_spectrogram_compiles_and_is_pytorchs():
    class Phase(nn.Module):
        def forward(self, x):
            return torch.stft(x, 64, 16, window=torch.hann_window(64), return_complex=True).angle()

    x = torch.randn(1, 128, generator=torch.Generator().manual_seed(0))
    bundle = glowbridge.compile(Phase(), x)
    # The last bin is real, so rounding decides between pi and -pi there.
    np.testing.assert_allclose(
        run(bundle, x)[0][:, 2:-2, 1:-1], Phase()(x)[:, 2:-2, 1:-1], atol=1e-3
    )
    np.testing.assert_array_equal(np.sin(run(bundle, 0 * x)[0]).round(5), 0)


@pytest.mark.parametrize("traced", [False, True])
def test_window_functions_have_pytorchs_values(traced):
    class Windows(nn.Module):
        def forward(self, x):
            kinds = torch.hamming_window, torch.hann_window, torch.blackman_window
            kinds += torch.bartlett_window, torch.kaiser_window
            windows = [
                *(kind(8) for kind in kinds),
                *(kind(8, periodic=False) for kind in kinds),
                *(kind(x.shape[-1], periodic=False) for kind in kinds),
                torch.hamming_window(1),
                torch.hamming_window(8, True, 0.6),
                torch.hamming_window(8, periodic=False, alpha=0.7, beta=0.3),
                torch.kaiser_window(8, True, beta=5.0),
                torch.hamming_window(8, dtype=torch.float64),
            ]
            return tuple(x * window for window in windows)

    x = torch.ones(8)
    source = load_model(torch.jit.trace(Windows(), x) if traced else Windows(), x, ModelOptions())
    session = onnxruntime.InferenceSession(source.proto.SerializeToString())
    results = session.run(None, {source.proto.graph.input[0].name: x.numpy()})
    for actual, expected in zip(results, Windows()(x), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=0, atol=1e-6)

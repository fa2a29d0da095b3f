"""PyTorch modules that were written for whole signals, given with one block as their example."""

import numpy as np
import pytest
from support.stream_graphs import Stepper

import glowbridge
from glowbridge.core.errors import ModelError
from glowbridge.core.progress import silent
from glowbridge.options import parse_model_options
from glowbridge.pipeline import verify_existing_bundle
from glowbridge.pipeline.model_loader import load_and_normalize
from glowbridge.runtime.streams import run_signal

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def unpadded(x, *layers):
    for layer in layers:
        y = torch.tanh(layer(x))
        x = y + x[..., -y.shape[-1] :]
    return x


def padded_once(x, *layers):
    return unpadded(F.pad(x, (2 * 21, 0)), *layers)


def dilated():
    return [nn.Conv1d(2, 2, 3, dilation=dilation) for dilation in (1, 4, 16)]


def u_net(x, down, middle, up):
    y = F.interpolate(middle(F.max_pool1d(down(x), 2)), scale_factor=2, mode="linear")
    return x + up(y)[..., : x.shape[-1]]


def cumulative_norm(x):
    counts = x.shape[1] * torch.arange(1, x.shape[2] + 1, dtype=x.dtype)
    return x - x.sum(1, keepdim=True).cumsum(2) / counts


def dual_path(x, across, along):
    """One recurrent layer runs across the channels of each frame, and one along time."""
    batch, channels, time = x.shape
    y, _ = across(x.permute(0, 2, 1).reshape(batch * time, channels, 1))
    y, _ = along(y.reshape(batch, time, channels, -1).transpose(1, 2).flatten(0, 1))
    return y.reshape(batch, channels, time, -1)


def framed(x, linear):
    return linear(x.unfold(2, 6, 2)).flatten(2).repeat_interleave(2, dim=2)


MODULES = {
    "unpadded": (lambda: Net(unpadded, *dilated()), 42),
    "padded once": (lambda: Net(padded_once, *dilated()), 0),
    "u-net": (
        lambda: Net(
            u_net,
            nn.Conv1d(2, 4, 4, stride=2, padding=1, padding_mode="reflect"),
            nn.Conv1d(4, 4, 3, padding="same"),
            nn.ConvTranspose1d(4, 2, 4, stride=2),
        ),
        10,
    ),
    "cumulative norm": (lambda: Net(cumulative_norm), 0),
    "dual path": (
        lambda: Net(
            dual_path,
            nn.GRU(1, 2, batch_first=True, bidirectional=True),
            nn.LSTM(4, 3, num_layers=2, batch_first=True),
        ),
        0,
    ),
    "framed": (lambda: Net(framed, nn.Linear(6, 2)), 8),
}


@pytest.mark.parametrize("case", MODULES)
def test_a_module_streams_on_a_signal_of_another_length(case):
    torch.manual_seed(0)
    make, delay = MODULES[case]
    model, x = make().eval(), torch.randn(2, 2, 404)
    bundle = glowbridge.compile(model, torch.randn(2, 2, 8), stream={"x": -1})
    stream = bundle.manifest.stream
    sizes = stream.multiple * np.random.default_rng(0).integers(1, 8 // stream.multiple + 1, 404)
    found = run_signal(bundle, {"x": x.numpy()}, sizes.tolist())["output"]
    np.testing.assert_allclose(found, model(x).detach(), atol=2e-5, strict=True)
    assert stream.outputs["output"].delay == delay


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[-1],
        lambda x: x * torch.linspace(0, 1, x.shape[-1]),
        lambda x: F.adaptive_avg_pool1d(x, 2),
        lambda x: x[..., -4:],
    ],
)
def test_a_trace_that_holds_the_length_is_refused(function):
    with pytest.raises(ModelError, match=r"layer '.*can't stream"):
        glowbridge.compile(Net(function), torch.randn(1, 2, 8), stream={"x": -1})


def test_a_range_in_a_named_shape_gives_the_largest_block():
    options = parse_model_options(stream="x=2", shape="x=1,2,seq", dim="seq=1..16")
    network = load_and_normalize(Net(unpadded, *dilated()), None, options, silent).network
    assert network.stream.block == 16


def test_a_failed_export_is_not_tried_at_other_lengths(monkeypatch):
    lengths = []

    def failing(module, tensors, **_):
        lengths.append(tensors[0].shape[2])
        raise RuntimeError(f"no rule for {tensors[0].shape}")

    monkeypatch.setattr(torch.export, "export", failing)
    with pytest.raises(ModelError, match="can't export"):
        glowbridge.compile(Net(unpadded, *dilated()), torch.randn(1, 2, 8), stream={"x": -1})
    assert lengths == [128]  # The module can't run on the shorter signals.


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (Net(lambda x: torch.fft.rfft(x, dim=1)), {}, "output 'output' is complex"),
        (Net(unpadded, *dilated()), {"window": 16}, "--window 16 gave the model"),
        (Net(unpadded, nn.Conv1d(3, 3, 3)), {}, r"input\[1, 2, 8\] to have 3 channels"),
    ],
)
def test_a_module_that_cannot_run_gets_the_cause(model, flags, message):
    with pytest.raises(ModelError, match=message):
        glowbridge.compile(model, torch.randn(1, 2, 8), stream={"x": -1}, **flags)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv1d(2, 8, 5, stride=2, padding=2), nn.ReLU(), nn.Conv1d(8, 8, 3, padding=1)),
        *(nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3)),
    ).eval()


def test_a_classifier_slides_with_one_hop_as_its_example():
    model, x = classifier(), torch.randn(1, 2, 80)
    options = parse_model_options(stream={"input": 2}, window=33)
    network = load_and_normalize(model, x[..., :4], options, silent).network
    for end, outputs in Stepper(network).blocks({"input": x.numpy()}, np.random.default_rng(0)):
        if end >= 33:
            expected = model(x[..., end - 33 : end]).detach()
            np.testing.assert_allclose(outputs["output"], expected, atol=1e-6)


@pytest.mark.parametrize("flags", [{}, {"int8_io": True}, {"window": 32}])
def test_a_stream_is_quantized_from_clips_of_any_length(flags):
    model = classifier() if "window" in flags else classifier()[:3]
    clips = np.random.default_rng(0).uniform(-1, 1, (40, 1, 2, 50)).astype(np.float32)
    flags = {"stream": {"input": 2}, "quantize": "int8", "calibration": clips, **flags}
    bundle = glowbridge.compile(model, torch.rand(1, 2, 8), **flags)
    assert verify_existing_bundle(bundle.path).status == "passed"

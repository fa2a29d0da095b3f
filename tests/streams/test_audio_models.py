"""Common audio architectures stream as written, with the delay that PyTorch shows they need."""

import numpy as np
import pytest

import glowbridge
from glowbridge.runtime.streams import run_signal

torch = pytest.importorskip("torch")
models = pytest.importorskip("support.audio_models")
pytestmark = pytest.mark.slow

MODELS = {
    "tcn": models.tcn,
    "codec": lambda: models.codec("constant"),
    "reflecting codec": lambda: models.codec("reflect"),
    "tasnet": models.TasNet,
    "vocoder": models.Vocoder,
    "crn": models.Crn,
    "demucs": models.Demucs,
    "masker": models.Masker,
}


def look_ahead(model, x, multiple):
    """The most outputs by which a NaN in the input's future reaches back."""
    rate, lags = model(x).shape[2] // x.shape[2], [0]
    for seen in range(multiple, 20 * multiple, multiple):
        y = model(torch.where(torch.arange(x.shape[2]) < seen, x, torch.nan))
        lags.append(seen * rate - int(y.isnan().any(1)[0].int().argmax()))
    return max(lags)


@pytest.mark.parametrize("case", MODELS)
def test_a_model_streams_with_its_least_delay(case):
    torch.manual_seed(0)
    model, x = MODELS[case]().eval(), torch.randn(1, 1, 800)
    name = "input" if isinstance(model, torch.nn.Sequential) else "x"
    bundle = glowbridge.compile(model, x[..., :32], stream={name: -1})
    stream = bundle.manifest.stream
    counts = np.random.default_rng(0).integers(1, 32 // stream.multiple + 1, 800)
    for sizes in (stream.multiple * counts, [stream.multiple] * 800):
        found = run_signal(bundle, {name: x.numpy()}, list(map(int, sizes)))["output"]
        np.testing.assert_allclose(found, model(x).detach(), atol=1e-5, strict=True)
    assert stream.outputs["output"].delay == look_ahead(model, x, stream.multiple)

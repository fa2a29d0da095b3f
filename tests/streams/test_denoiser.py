"""A waveform denoiser of the usual kind streams as it was written, from its STFT to its inverse."""

import numpy as np
import pytest

import glowbridge
from glowbridge.pipeline import verify_existing_bundle
from glowbridge.runtime.streams import run_signal

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

SIZE, HOP = 128, 32


class Denoiser(nn.Module):
    """The encoder halves the bins twice and the frame rate once, and the decoder undoes that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(SIZE))
        self.down1 = nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 0))
        self.down2 = nn.Conv2d(4, 8, (3, 3), stride=(2, 2), padding=(1, 1))
        self.gru = nn.GRU(8 * 17, 8 * 17, batch_first=True)
        self.up2 = nn.ConvTranspose2d(16, 4, (3, 3), stride=(2, 2), padding=(1, 1))
        self.up1 = nn.ConvTranspose2d(8, 2, (3, 2), stride=(2, 1), padding=(1, 0))

    def forward(self, audio):
        spectrum = torch.stft(audio, SIZE, HOP, window=self.window, return_complex=True)
        parts = torch.view_as_real(spectrum).permute(0, 3, 1, 2)
        first = F.elu(self.down1(F.pad(parts, (1, 0))))
        second = F.elu(self.down2(first))
        frames, _ = self.gru(second.flatten(1, 2).transpose(1, 2))
        x = frames.transpose(1, 2).reshape(second.shape)
        x = F.elu(self.up2(torch.cat([x, second], 1)))
        mask = torch.tanh(self.up1(torch.cat([x, first], 1))[..., :-1])
        cleaned = spectrum * torch.complex(mask[:, 0], mask[:, 1])
        return {"clean": torch.istft(cleaned, SIZE, HOP, window=self.window)}


@pytest.mark.slow
def test_a_denoiser_equals_its_original_but_for_the_delay():
    torch.manual_seed(0)
    model = Denoiser().eval()
    bundle = glowbridge.compile(model, torch.randn(1, 8 * HOP), stream={"audio": -1})
    assert bundle.manifest.stream.multiple == 2 * HOP
    assert bundle.manifest.stream.outputs["clean"].delay <= SIZE + 2 * HOP

    audio = torch.randn(1, 500 * HOP)
    sizes = 2 * HOP * np.random.default_rng(0).integers(1, 5, 250)
    found = run_signal(bundle, {"audio": audio.numpy()}, sizes.tolist())["clean"]
    np.testing.assert_allclose(found, model(audio)["clean"].detach(), atol=2e-5)
    assert verify_existing_bundle(bundle.path).status == "passed"

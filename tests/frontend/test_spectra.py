"""PyTorch's Fourier transforms and complex arithmetic, and torchaudio's front ends."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import glowbridge
from glowbridge.runtime.streams import run_signal


class Cases(nn.Module):
    def __init__(self, compute):
        super().__init__()
        torch.manual_seed(0)
        self.compute, self.gains = compute, nn.Parameter(torch.rand(17, 1) + 0.5)
        self.mix = nn.Parameter(torch.randn(17, 17, dtype=torch.complex64))
        self.register_buffer("window", torch.hann_window(32))

    def stft(self, x, **options):
        return torch.stft(x, 32, 8, window=self.window, return_complex=True, **options)

    def forward(self, x):
        results = self.compute(self, x).items()
        return {
            k: torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for k, y in results
        }


def check(module, *lengths, tolerance=2e-5):
    """Compiles for one length, or for all between the first and the last, and compares at each."""
    dim = {"dim": {"n": f"{lengths[0]}..{lengths[-1]}"}} if lengths[1:] else {}
    bundle = glowbridge.compile(
        module, shape=f"x=2,{'n' if dim else lengths[0]}", verify=False, **dim
    )
    for length in lengths:
        x = torch.randn(2, length, generator=torch.Generator().manual_seed(length))
        actual = bundle.run({"x": x.numpy()})
        for name, y in module(x).items():
            wanted = y.detach().resolve_neg().numpy()
            bound = tolerance * np.abs(wanted).max()
            np.testing.assert_allclose(actual[name], wanted, 0, bound, err_msg=name, strict=True)
    return bundle


def masking(net, x):
    z = net.stft(x)
    z = torch.polar(z.abs() ** 0.5, z.angle()) * torch.complex(z.imag.tanh(), z.real.sigmoid())
    z = (z.conj() * net.gains)[:, None].squeeze(1)
    z[:, 12:] = 0
    return {"y": torch.istft(z, 32, 8, window=net.window, length=x.shape[-1])}


@pytest.mark.slow
def test_a_mask_on_a_spectrum_at_run_time_lengths():
    check(Cases(masking), 40, 41, 77, 96)


def arithmetic(net, x):
    z = net.stft(x, pad_mode="constant")
    w, level = z.flip(0) + (15 + 0.5j), z.abs()
    scaled = z.clone()
    scaled *= level
    scaled[:, 1] = w[:, 2]
    scaled[:, 3:5] += 1j
    scaled.imag[:, 6] = 2
    return {
        "sums": (1 - z + level - (2 + 1j) - w * 3).sum(1) + (level - z).mean(1),
        "quotients": z / w + level / w + z / (level + 1) + 2 / w + z / 2j + w.reciprocal(),
        "powers": z**2 + w**0.3 + w.sqrt() + w.log() + z.sgn() + z.square(),
        "phasor": level * torch.exp(1j * z.angle()),
        "conjugates": z.conj().imag + torch.conj_physical(w).real + (z.mH.mT * z).real,
        "products": net.mix @ z + torch.einsum("fg,bgt->bft", net.mix, w),
        "moved": torch.cat([z, level], 1).permute(2, 0, 1).roll(1, 1).flatten(1)[:, ::3],
        "stacked": torch.stack(z.unbind(0)[::-1], -1).chunk(2, 0)[1],
        "padded": functional.pad(z, (1, 2), value=1.5),
        "chosen": torch.where(level > 2, z, 0) + z.masked_fill(level > 3, 1j) + z * (level < 4),
        "pairs": torch.view_as_complex(torch.view_as_real(z).tanh().contiguous()),
        "cast": level.to(torch.complex64) + torch.zeros_like(z) + torch.ones_like(z),
        "assigned": scaled,
    }


def transforms(net, x):
    z, frames = net.stft(x), x[:, :36].reshape(2, 1, 36) * x[:, :, None]
    half = torch.fft.rfft(frames, norm="ortho")
    return {
        "half": half,
        "cut": torch.fft.irfft(half, 30) + torch.fft.irfft(half, 45, norm="forward")[..., :30],
        "padded": torch.fft.rfft(frames, 64),
        "whole": torch.fft.ifft(torch.fft.fft(frames) * frames, 40),
        "across": torch.fft.fft(z, dim=1),
        "plain": torch.istft(z * net.gains, 32, 8, window=net.window),
        "short": torch.stft(x[0], 36, 5, 20, net.window[:20], False, "reflect", True, False, True),
        "of_complex": torch.stft(torch.complex(x, x.tanh()), 32, 8, window=net.window),
    }


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(64,), (40, 53, 96)])
@pytest.mark.parametrize("compute", [arithmetic, transforms])
def test_complex_operators(compute, lengths):
    check(Cases(compute), *lengths)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(4000,), (1000, 2345, 4000)])
def test_torchaudio_front_ends(lengths):
    audio = pytest.importorskip("torchaudio").transforms

    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.mel = audio.MelSpectrogram(n_fft=512, win_length=400, hop_length=160, n_mels=80)
            self.mfcc = audio.MFCC(n_mfcc=13, melkwargs={"n_mels": 40, "normalized": True})
            self.there, self.back = audio.Spectrogram(power=None), audio.InverseSpectrogram()

        def forward(self, x):
            return {"mel": self.mel(x), "mfcc": self.mfcc(x), "same": self.back(self.there(x))}

    assert "filter_bank" in [
        call.kernel for call in check(Features(), *lengths).manifest.plan.calls
    ]


class Denoiser(nn.Module):
    def __init__(self, center):
        super().__init__()
        self.options = {"window": torch.hamming_window(100), "center": center}
        self.encoder = nn.Conv2d(2, 2, (2, 3), (1, 2), (0, 1))
        self.recurrent = nn.GRU(52, 52, batch_first=True)
        self.decoder = nn.ConvTranspose2d(2, 2, (2, 3), (1, 2), (0, 1))

    def forward(self, x):
        z = torch.stft(x, 100, 40, return_complex=True, **self.options)
        skip = self.encoder(functional.pad(torch.view_as_real(z).permute(0, 3, 2, 1), (0, 0, 1, 0)))
        hidden = self.recurrent(skip.transpose(1, 2).flatten(2))[0].unflatten(2, (2, 26))
        mask = self.decoder(hidden.transpose(1, 2) + skip)[:, :, :-1].tanh().transpose(2, 3)
        return torch.istft(z * torch.complex(mask[:, 0], mask[:, 1]), 100, 40, **self.options)


@pytest.mark.slow
@pytest.mark.parametrize("center", [True, False])
def test_a_denoiser_streams_from_waveform_to_waveform(center):
    torch.manual_seed(0)
    module, x = Denoiser(center).eval(), torch.randn(1, 40 * 60)
    bundle = glowbridge.compile(module, x[:, :160], stream={"x": -1}, verify=False)
    [actual] = run_signal(bundle, {"x": x.numpy()}, [40, 160, 120, 80] * 6).values()
    np.testing.assert_allclose(actual, module(x).detach(), atol=2e-5)

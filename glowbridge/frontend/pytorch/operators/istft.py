"""Decomposes `torch.istft` into an inverse DFT and an overlap-add.

PyTorch's own decomposition scatters each sample by an index, which exports as an invalid graph.
"""

import torch
from torch import Tensor
from torch.nn import functional

# PyTorch refuses a smaller envelope, so this applies only past the last frame, to give zeros.
_LEAST_ENVELOPE = 1e-11


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Takes the arguments of `aten::istft`."""
    hop, norm = hop_length or n_fft // 4, "ortho" if normalized else "backward"
    spectra = input.transpose(-1, -2)
    frames = (torch.fft.ifft if return_complex else torch.fft.irfft)(spectra, n_fft, norm=norm)
    if window is None:
        window = torch.ones(win_length or n_fft, dtype=input.dtype.to_real())
    margin = n_fft - len(window)
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    count, start = frames.shape[-2], n_fft // 2 if center else 0
    if length is None:
        length = n_fft + hop * (count - 1) - 2 * start

    def joined(pieces: Tensor) -> Tensor:
        signal = _overlap_add(pieces, hop)
        missing = torch.sym_max(start + length - signal.shape[-1], 0)  # type: ignore[no-untyped-call]
        return functional.pad(signal, (0, missing)).narrow(-1, start, length)

    envelope = joined((window * window).expand(count, n_fft))
    return joined(frames * window) / envelope.clamp(min=_LEAST_ENVELOPE)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Sums (..., frames, samples) into a signal in which they start `hop` apart. Zeros may follow.

    Each round adds the second half of every frame to the first half of a later one, until the
    frames no longer overlap. Slices, pads and sums take run-time lengths, and can be streamed.
    """
    while (size := frames.shape[-1]) > hop:
        delay = -(-size // (2 * hop))
        kept = delay * hop
        early = functional.pad(frames[..., :kept], (0, 0, 0, delay))
        frames = early + functional.pad(frames[..., kept:], (0, 2 * kept - size, delay, 0))
    return functional.pad(frames, (0, hop - size)).flatten(-2)

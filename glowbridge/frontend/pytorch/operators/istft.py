"""Decomposes `torch.istft` into an inverse DFT and an overlap-add.

PyTorch's own decomposition scatters each sample by an index, which exports as an invalid graph.
"""

import torch
from torch import Tensor
from torch.nn import functional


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
    """Takes the arguments of `aten::istft`. The exporter has few operators for complex tensors."""
    hop, norm = hop_length or n_fft // 4, "ortho" if normalized else "backward"
    parts = torch.view_as_real(input)
    parts = parts.reshape(-1, *parts.shape[-3:]).transpose(1, 2)  # batch, frame, bin, part
    if return_complex:
        whole = torch.fft.ifft(torch.view_as_complex(parts.contiguous()), norm=norm)
        frames = torch.view_as_real(whole).permute(3, 0, 1, 2).flatten(0, 1)
    else:
        half = torch.view_as_complex(parts[:, :, : n_fft // 2 + 1].contiguous())
        frames = torch.fft.irfft(half, n_fft, norm=norm)
    if window is None:
        window = torch.ones(win_length or n_fft, dtype=frames.dtype)
    margin = n_fft - len(window)
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    signal = _overlap_add(frames * window, hop)
    envelope = _overlap_add((window * window).expand(1, frames.shape[1], n_fft), hop)
    start = n_fft // 2 if center else 0
    end = signal.shape[1] - start if length is None else start + length
    signal = signal[:, start:end] / envelope[:, start:end]
    if signal.shape[1] < end - start:
        signal = functional.pad(signal, (0, end - start - signal.shape[1]))
    if return_complex:
        pairs = signal.reshape(2, *input.shape[:-2], -1).movedim(0, -1)
        return torch.view_as_complex(pairs.contiguous())
    return signal.reshape(*input.shape[:-2], -1)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Sums each batch's frames into one signal, in which they start `hop` samples apart."""
    batch, count, size = frames.shape
    total = size + hop * (count - 1)
    summed = functional.fold(frames.transpose(1, 2), (1, total), (1, size), stride=(1, hop))
    return summed.reshape(batch, total)

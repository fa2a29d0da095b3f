"""Small audio models, written for whole clips in the way that such models usually are."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm


class Chomp(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[:, :, : -self.size].contiguous()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def tcn():
    def half(d):
        conv = weight_norm(nn.Conv1d(4, 4, 3, padding=2 * d, dilation=d))
        return conv, Chomp(2 * d), nn.ReLU(), nn.Dropout(0.2)

    blocks = [Residual(*half(d), *half(d)) for d in (1, 2, 4)]
    return nn.Sequential(nn.Conv1d(1, 4, 1), *blocks, nn.Conv1d(4, 1, 1))


class CausalConv(nn.Module):
    """Pads the end too, if the last frame would be incomplete."""

    def __init__(self, inputs, outputs, taps, stride=1, dilation=1, mode="constant"):
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(inputs, outputs, taps, stride, dilation=dilation))
        self.span, self.stride, self.mode = (taps - 1) * dilation + 1, stride, mode

    def forward(self, x):
        before = self.span - self.stride
        frames = math.ceil((x.shape[-1] - self.span + before) / self.stride)
        after = frames * self.stride + self.span - before - x.shape[-1]
        return self.conv(F.pad(x, (before, after), self.mode))


class SkipLstm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.lstm = nn.LSTM(size, size, 2)

    def forward(self, x):
        x = x.permute(2, 0, 1)
        return (self.lstm(x)[0] + x).permute(1, 2, 0)


def codec(mode):
    def residual(size):
        first = CausalConv(size, size // 2, 3, dilation=2, mode=mode)
        return Residual(nn.ELU(), first, nn.ELU(), CausalConv(size // 2, size, 1, mode=mode))

    layers = [CausalConv(1, 4, 7, mode=mode)]
    for size, stride in ((4, 2), (8, 4)):
        layers += [
            residual(size),
            nn.ELU(),
            CausalConv(size, 2 * size, 2 * stride, stride, 1, mode),
        ]
    layers.append(SkipLstm(16))
    for size, stride in ((8, 4), (4, 2)):
        up = weight_norm(nn.ConvTranspose1d(2 * size, size, 2 * stride, stride))
        layers += [nn.ELU(), up, Chomp(stride), residual(size)]
    return nn.Sequential(*layers, nn.ELU(), CausalConv(4, 1, 7, mode=mode))


class CumulativeNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gain, self.bias = (nn.Parameter(torch.rand(1, size, 1)) for _ in range(2))

    def forward(self, x):
        channels, frames = x.shape[1:]
        total, power = torch.cumsum(x.sum(1), dim=1), torch.cumsum(x.pow(2).sum(1), dim=1)
        count = torch.arange(channels, channels * (frames + 1), channels).type(x.type())
        count = count.view(1, -1).expand_as(total)
        mean = total / count
        deviation = ((power - 2 * mean * total) / count + mean.pow(2) + 1e-8).sqrt()
        x = (x - mean.unsqueeze(1).expand_as(x)) / deviation.unsqueeze(1).expand_as(x)
        return x * self.gain.expand_as(x) + self.bias.expand_as(x)


class TasNet(nn.Module):
    """Separates two speakers, whose signals share the batch axis in the decoder."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(1, 8, 8, stride=4, bias=False)
        blocks = [
            Residual(
                *(nn.Conv1d(4, 8, 1), nn.PReLU(), CumulativeNorm(8)),
                *(nn.Conv1d(8, 8, 3, dilation=d, padding=2 * d, groups=8), Chomp(2 * d)),
                *(nn.PReLU(), CumulativeNorm(8), nn.Conv1d(8, 4, 1)),
            )
            for d in (1, 2)
        ]
        self.masks = nn.Sequential(
            CumulativeNorm(8), nn.Conv1d(8, 4, 1), *blocks, nn.PReLU(), nn.Conv1d(4, 16, 1)
        )
        self.decoder = nn.ConvTranspose1d(8, 1, 8, stride=4, bias=False)

    def forward(self, x):
        batch, silence = len(x), torch.zeros(len(x), 1, 4).type(x.type())
        frames = self.encoder(torch.cat([silence, x, silence], 2))
        masks = torch.sigmoid(self.masks(frames)).view(batch, 2, 8, -1)
        y = self.decoder((frames.unsqueeze(1) * masks).view(batch * 2, 8, -1))
        return y[:, :, 4:-4].contiguous().view(batch, 2, -1)


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()

        def conv(size, taps, d):
            padding = (taps - 1) * d // 2
            return weight_norm(nn.Conv1d(size, size, taps, dilation=d, padding=padding))

        def block(size, taps):
            return Residual(
                nn.LeakyReLU(0.1), conv(size, taps, 3), nn.LeakyReLU(0.1), conv(size, taps, 1)
            )

        self.first, self.last = nn.Conv1d(1, 8, 7, padding=3), nn.Conv1d(2, 1, 7, padding=3)
        self.ups = nn.ModuleList(
            weight_norm(nn.ConvTranspose1d(2 * n, n, 2 * n, n, padding=n // 2)) for n in (4, 2)
        )
        self.blocks = nn.ModuleList(nn.ModuleList([block(n, 3), block(n, 5)]) for n in (4, 2))

    def forward(self, x):
        x = self.first(x)
        for up, blocks in zip(self.ups, self.blocks, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            x = sum(block(x) for block in blocks) / len(blocks)
        return torch.tanh(self.last(F.leaky_relu(x)))


class Crn(nn.Module):
    """A convolutional recurrent network on frames of 16 samples."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(n, 2 * n, (2, 3), (1, 2), (1, 0)) for n in (1, 2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(n) for n in (2, 4))
        self.lstm = nn.LSTM(12, 12, 2, batch_first=True)
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(4 * n, n, (2, 3), (1, 2), output_padding=(0, 2 - n)) for n in (2, 1)
        )

    def forward(self, x):
        x, skips = x.view(len(x), 1, -1, 16), []
        for conv, norm in zip(self.down, self.norms, strict=True):
            skips.append(x := F.elu(norm(conv(x)[:, :, :-1, :].contiguous())))
        batch, channels, frames, _ = x.shape
        x, _ = self.lstm(x.transpose(1, 2).contiguous().view(batch, frames, -1))
        x = x.contiguous().view(batch, frames, channels, -1).transpose(1, 2)
        for conv in self.up:
            x = F.softplus(conv(torch.cat((x, skips.pop()), dim=1))[:, :, :-1, :])
        return x.flatten(2)


class Demucs(nn.Module):
    """Unpadded strided convolutions, with skips that are cut to the decoder's length."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Sequential(nn.Conv1d(a, b, 4, 2), nn.ReLU(), nn.Conv1d(b, 2 * b, 1), nn.GLU(1))
            for a, b in ((1, 4), (4, 8))
        )
        self.lstm = SkipLstm(8)
        self.decoder = nn.ModuleList(
            nn.Sequential(nn.Conv1d(a, 2 * a, 1), nn.GLU(1), nn.ConvTranspose1d(a, b, 4, 2))
            for a, b in ((8, 4), (4, 1))
        )

    def forward(self, x):
        length, skips = x.shape[-1], []
        x = F.pad(x, (0, 2))
        for encode in self.encoder:
            skips.append(x := encode(x))
        x = self.lstm(x)
        for decode in self.decoder:
            x = decode(x + skips.pop()[..., : x.shape[-1]])
        return x[..., :length]


class Masker(nn.Module):
    """A centred STFT whose window doesn't start at 0, a recurrent mask, and the inverse."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hamming_window(32))
        self.gru = nn.GRU(17, 17, batch_first=True)

    def forward(self, x):
        spectrum = torch.stft(x[:, 0], 32, 8, window=self.window, return_complex=True)
        mask = torch.sigmoid(self.gru(spectrum.abs().transpose(1, 2))[0]).transpose(1, 2)
        return torch.istft(spectrum * mask, 32, 8, window=self.window)[:, None]

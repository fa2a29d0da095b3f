"""The layers that follow the transformer in a sentence-transformers model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _total(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1)


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    return _total(states, weights) / weights.sum(1).clamp(min=1e-9)


def _at(states: Tensor, places: Tensor, place: Tensor) -> Tensor:
    return _total(states, (places == place).float())


# Each takes the states, a mask of the tokens that count, and each token's place from 1.
POOLINGS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask, places: _at(x, places, (places + (1 - mask) * 1e9).amin(1)),
    "lasttoken": lambda x, mask, places: _at(x, places, (places * mask).amax(1)),
    "max": lambda x, mask, _: x.masked_fill(mask == 0, -1e9).amax(1),
    "mean": lambda x, mask, _: _mean(x, mask),
    "mean_sqrt_len_tokens": lambda x, mask, _: _mean(x, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda x, mask, places: _mean(x, mask * places),
}


class Pooling(torch.nn.Module):
    """Joins the results of the poolings in `modes`, which leave out the first `skipped` tokens."""

    def __init__(self, modes: Sequence[str], skipped: int) -> None:
        super().__init__()
        self._modes, self._skipped = modes, skipped

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        places = torch.arange(1, states.shape[1] + 1).float().reshape(1, -1, 1)
        mask = mask.float().unsqueeze(-1)
        if self._skipped:
            mask = mask * (places > self._skipped).float()
        return torch.cat([POOLINGS[mode](states, mask, places) for mode in self._modes], dim=1)


class Dense(torch.nn.Module):
    """A dense layer, with the names under which the library saves its weights."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool, activation: torch.nn.Module, residual: object
    ) -> None:
        super().__init__()
        self.linear, self.activation_function = torch.nn.Linear(inputs, outputs, bias), activation
        self.residual: torch.nn.Module | None = None
        if residual:
            is_square = inputs == outputs
            self.residual = (
                torch.nn.Identity() if is_square else torch.nn.Linear(inputs, outputs, bias=False)
            )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class Normalize(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.normalize(x, dim=1)

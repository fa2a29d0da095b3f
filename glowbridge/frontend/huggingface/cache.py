"""A key-value cache of fixed capacity, whose tensors are a module's inputs and outputs.

Each tensor is (capacity, heads, head size), which makes a token's entries contiguous and puts them
right after the previous token's. `normalize/state/caches.py` finds the pattern that this exports.
"""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.state.module_state import Tensors


def empty_cache(example: Cache, capacity: int, model_name: str) -> Tensors:
    """Returns the `past_*` inputs of a first step, shaped after a `DynamicCache` that was used."""
    tensors = {"past_length": torch.zeros(1, dtype=torch.int64)}
    layer: Any
    for index, layer in enumerate(example.layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None:
            raise ModelError(
                f"layer {index} of {model_name} doesn't keep keys and values, the only "
                "state that a decoder can have. Export one step of it with its state yourself"
            )
        for part, entry in (("key", layer.keys), ("value", layer.values)):
            _, heads, _, width = entry.shape
            tensors[f"past_{part}_{index}"] = torch.zeros(capacity, heads, width)
    return tensors


class FixedCache(Cache):
    """The cache of one step, which stores the entries of `count` tokens after `past_length`.

    Attention gets its filled part, whose size is a computed length. With `masks`, it gets the whole
    cache instead, so that every shape is fixed.
    """

    def __init__(self, past: Tensors, count: int = 1, *, masks: bool = False) -> None:
        self.past_length = past["past_length"]
        self.present_length = self.past_length + count
        self.positions = (self.past_length + torch.arange(count)).unsqueeze(0)
        self.capacity = int(past["past_key_0"].shape[0])
        places = torch.arange(self.capacity)
        self.size = self.capacity if masks else places[: self.present_length[0]].shape[0]
        self._is_filled = (places < self.present_length).reshape(-1, 1, 1) if masks else None
        self._index = self.positions.reshape(-1, 1, 1)
        indices = range(sum(name.startswith("past_key_") for name in past))
        self._own = [_Layer(self, past[f"past_key_{i}"], past[f"past_value_{i}"]) for i in indices]
        super().__init__(layers=[*self._own])

    def stored(self, buffer: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Returns `buffer` with this step's entries, which are (1, heads, tokens, head size)."""
        entries = states[0].transpose(0, 1)
        return buffer.scatter(0, self._index.expand_as(entries), entries)

    def visible(self, buffer: torch.Tensor) -> torch.Tensor:
        """Returns what attention reads of `buffer`, as (1, heads, size, head size)."""
        # Empty entries are zeroed, because an attention mask would let a NaN in them through.
        is_filled = self._is_filled
        part = buffer[: self.size] if is_filled is None else torch.where(is_filled, buffer, 0.0)
        return part.transpose(0, 1).unsqueeze(0)

    def outputs(self) -> Tensors:
        """The `present_*` outputs, once the model has run."""
        tensors = {"present_length": self.present_length}
        for index, layer in enumerate(self._own):
            tensors[f"present_key_{index}"], tensors[f"present_value_{index}"] = layer.buffers
        return tensors


class _Layer(CacheLayerMixin):
    """One layer's keys and values."""

    is_compileable = True

    def __init__(self, cache: FixedCache, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._cache, self.buffers = cache, [keys, values]
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, because the constructor was given the buffers."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.buffers = [*map(self._cache.stored, self.buffers, (key_states, value_states))]
        keys, values = map(self._cache.visible, self.buffers)
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._cache.size, 0

    def get_seq_length(self) -> Any:
        return self._cache.past_length.reshape(())

    def get_max_length(self) -> int:
        return self._cache.capacity

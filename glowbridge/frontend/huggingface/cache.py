"""A key-value cache of fixed capacity, whose tensors are a module's inputs and outputs.

Each tensor is (capacity, heads, head size), which makes a token's entries contiguous and puts them
right after the previous token's. `normalize/state/caches.py` finds the pattern that this exports.
"""

import weakref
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
    """The cache of one step, which stores the entries of `count` tokens after `past_length`."""

    def __init__(self, past: Tensors, count: int = 1) -> None:
        self.past_length = past["past_length"]
        self.present_length = self.past_length + count
        self.positions = (self.past_length + torch.arange(count)).unsqueeze(0)
        self.capacity = int(past["past_key_0"].shape[0])
        # The size of this slice is a computed length, which all layers share.
        self.filled = torch.arange(self.capacity)[: self.present_length[0]].shape[0]
        self.index = self.positions.reshape(-1, 1, 1)
        indices = range(sum(name.startswith("past_key_") for name in past))
        self._own = [_Layer(self, past[f"past_key_{i}"], past[f"past_value_{i}"]) for i in indices]
        super().__init__(layers=[*self._own])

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
        # A cycle would keep the tensors of many calls alive until the next garbage collection.
        self._cache: FixedCache = weakref.proxy(cache)
        self.buffers = [keys, values]
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, because the constructor was given the buffers."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        entries = (states[0].transpose(0, 1) for states in (key_states, value_states))
        self.buffers = [
            buffer.scatter(0, self._cache.index.expand_as(new), new)
            for buffer, new in zip(self.buffers, entries, strict=True)
        ]
        keys, values = (
            buffer[: self._cache.filled].transpose(0, 1).unsqueeze(0) for buffer in self.buffers
        )
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._cache.filled, 0

    def get_seq_length(self) -> Any:
        return self._cache.past_length.reshape(())

    def get_max_length(self) -> int:
        return self._cache.capacity

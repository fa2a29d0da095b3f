"""Wraps a causal model as a module that decodes one token, with its KV cache as inputs and outputs.

It works through the `Cache` and `AttentionInterface` extension points of transformers, so no
architecture needs code of its own. Each cache is (capacity, heads, head size), which makes a
token's entries contiguous and puts them right after the previous token's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)
from transformers.masking_utils import eager_mask

from glowbridge.core.errors import ModelError

TOKENS, LOGITS = "input_ids", "logits"
_ATTENTION = "glowbridge"


class DecoderStep(torch.nn.Module):
    """Maps a token and the `past_*` tensors to the logits and the `present_*` tensors."""

    def __init__(self, model: PreTrainedModel, capacity: int) -> None:
        super().__init__()
        self.model, self.original_name = model, type(model).__name__
        self._capacity = capacity

    def examples(self) -> dict[str, torch.Tensor]:
        """Returns the inputs of a first step. One call with a `DynamicCache` gives their shapes."""
        token = torch.zeros((1, 1), dtype=torch.int64)
        cache = DynamicCache(config=self.model.config)
        self.model(input_ids=token, cache=cache, use_cache=True)
        tensors = {TOKENS: token, "past_length": torch.zeros(1, dtype=torch.int64)}
        layer: Any
        for index, layer in enumerate(cache.layers):
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None:
                raise ModelError(
                    f"layer {index} of {self.original_name} doesn't keep keys and values, the only "
                    "state that a decoder can have. Export one step of it with its state yourself"
                )
            for part, entry in (("key", layer.keys), ("value", layer.values)):
                _, heads, _, width = entry.shape
                tensors[f"past_{part}_{index}"] = torch.zeros(()).expand(
                    self._capacity, heads, width
                )
        return tensors

    def forward(self, **past: torch.Tensor) -> dict[str, torch.Tensor]:
        token, length = past.pop(TOKENS), past.pop("past_length")
        filled = (torch.arange(self._capacity) <= length).reshape(-1, 1, 1)
        layers = [
            _StaticCacheLayer(
                past[f"past_key_{index}"], past[f"past_value_{index}"], length, filled
            )
            for index in range(len(past) // 2)
        ]
        with _use_grouped_attention(self.model):
            result = self.model(
                input_ids=token,
                position_ids=length.reshape(1, 1),
                cache=Cache(layers=list(layers)),
                use_cache=True,
                return_dict=True,
            )
        outputs = {LOGITS: result.logits, "present_length": length + 1}
        for index, layer in enumerate(layers):
            outputs[f"present_key_{index}"], outputs[f"present_value_{index}"] = layer.buffers
        return outputs


class _StaticCacheLayer(CacheLayerMixin):
    """One layer's KV cache, in fixed-size buffers that are written at the index `length`."""

    is_compileable = True

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, length: torch.Tensor, filled: torch.Tensor
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers, self._length, self._filled = [keys, values], length, filled
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, because the constructor was given the buffers."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        entries = (states[0].transpose(0, 1) for states in (key_states, value_states))
        self.buffers = [
            buffer.scatter(0, self._length.expand(entry.shape), entry)
            for buffer, entry in zip(self.buffers, entries, strict=True)
        ]
        # Unfilled entries are zeroed, because an attention mask would let a NaN in them through.
        keys, values = (
            torch.where(self._filled, buffer, 0.0).transpose(0, 1).unsqueeze(0)
            for buffer in self.buffers
        )
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._length.reshape(())

    def get_max_length(self) -> int:
        return len(self._filled)


@contextmanager
def _use_grouped_attention(model: PreTrainedModel) -> Iterator[None]:
    """Switches the model's attention to ours, unless it predates `AttentionInterface`."""
    AttentionInterface.register(_ATTENTION, _grouped_query_attention)
    AttentionMaskInterface.register(_ATTENTION, eager_mask)
    before = model.config._attn_implementation
    model.config._attn_implementation = _ATTENTION if model._supports_attention_backend else before
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _grouped_query_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for one token, without repeating keys and values for each query head.

    The query heads that share a key head become the rows of one matrix product.
    """
    for argument, feature in (("s_aux", "attention sinks"), ("position_bias", "a position bias")):
        if others.get(argument) is not None:
            raise ModelError(f"{type(module).__name__} uses {feature}, which is not supported")
    _, heads, _, width = query.shape
    scores = query.reshape(1, key.shape[1], -1, width) @ key.transpose(-1, -2)
    scores = scores * (width**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    weights = torch.softmax(scores + attention_mask, dim=-1)
    return (weights @ value).reshape(1, 1, heads, -1), None

"""Wraps an encoder-decoder as a module that encodes its source and decodes one token.

The cross-attention keys and values are outputs, which is where the graph divides: the entry point
`encoder` computes them once, and `decoder` reads them for each token.
"""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from glowbridge.frontend.huggingface.attention import use_grouped_attention
from glowbridge.frontend.huggingface.cache import FixedCache, empty_cache
from glowbridge.frontend.pytorch.state.module_state import Tensors

TOKENS, LOGITS, CROSS = "decoder_input_ids", "logits", "cross_"


class EncoderDecoderStep(torch.nn.Module):
    """Maps the source, a token and the `past_*` tensors to `logits`, `present_*` and `cross_*`.

    `features` turns the input named `source` into what the encoder takes.
    """

    def __init__(self, model: Any, source: str, features: torch.nn.Module, capacity: int) -> None:
        super().__init__()
        self.model, self.original_name = model, type(model).__name__
        self.source, self.features, self._capacity = source, features.eval(), capacity

    def examples(self, source: torch.Tensor) -> Tensors:
        """Returns the inputs of a first step. One call with a `DynamicCache` gives their shapes."""
        token = torch.zeros((1, 1), dtype=torch.int64)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._logits(source, token, cache)
        past = empty_cache(cache.self_attention_cache, self._capacity, self.original_name)
        return {self.source: source, TOKENS: token, **past}

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        own = FixedCache(inputs)
        cross = [_CrossAttentionLayer() for _ in own.layers]  # type: ignore[no-untyped-call]
        cache = EncoderDecoderCache(own, Cache(layers=[*cross]))
        with use_grouped_attention(self.model):
            outputs = {LOGITS: self._logits(inputs[self.source], inputs[TOKENS], cache)}
        for index, layer in enumerate(cross):
            outputs[f"{CROSS}key_{index}"], outputs[f"{CROSS}value_{index}"] = layer.stored
        return outputs | own.outputs()

    def _logits(self, source: torch.Tensor, token: torch.Tensor, cache: Cache) -> torch.Tensor:
        encoded = self.model.get_encoder()(self.features(source), return_dict=True)
        result = self.model(
            encoder_outputs=encoded,
            decoder_input_ids=token,
            cache=cache,
            use_cache=True,
            return_dict=True,
        )
        logits: torch.Tensor = result.logits
        return logits


class _CrossAttentionLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Keeps one layer's keys and values, each as (heads, source length, head size)."""

    stored: tuple[torch.Tensor, torch.Tensor]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.stored = key_states[0], value_states[0]
        return keys.unsqueeze(0), values.unsqueeze(0)

"""Wraps a causal model as a module that decodes one token, with its KV cache as inputs and outputs.

It works through the `Cache` and `AttentionInterface` extension points of transformers, so no
architecture needs code of its own.
"""

import torch
from transformers import DynamicCache, PreTrainedModel

from glowbridge.frontend.huggingface.attention import use_grouped_attention
from glowbridge.frontend.huggingface.cache import FixedCache, empty_cache
from glowbridge.frontend.pytorch.state.module_state import Tensors

TOKENS, LOGITS = "input_ids", "logits"


class DecoderStep(torch.nn.Module):
    """Maps a token and the `past_*` tensors to the logits and the `present_*` tensors."""

    def __init__(self, model: PreTrainedModel, capacity: int) -> None:
        super().__init__()
        self.model, self.original_name = model, type(model).__name__
        self._capacity = capacity

    def examples(self) -> Tensors:
        """Returns the inputs of a first step. One call with a `DynamicCache` gives their shapes."""
        token = torch.zeros((1, 1), dtype=torch.int64)
        cache = DynamicCache(config=self.model.config)
        self.model(input_ids=token, cache=cache, use_cache=True)
        return {TOKENS: token, **empty_cache(cache, self._capacity, self.original_name)}

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        cache = FixedCache(inputs)
        with use_grouped_attention(self.model):
            result = self.model(
                input_ids=inputs[TOKENS],
                position_ids=cache.positions,
                cache=cache,
                use_cache=True,
                return_dict=True,
            )
        return {LOGITS: result.logits, **cache.outputs()}

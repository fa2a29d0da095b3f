"""Wraps a causal model as a module that reads a block of tokens, and scores the next one.

It works through the `Cache` and `AttentionInterface` extension points of transformers, so no
architecture needs code of its own.
"""

import inspect

import torch
from transformers import DynamicCache, PreTrainedModel

from glowbridge.frontend.huggingface.attention import use_grouped_attention
from glowbridge.frontend.huggingface.cache import FixedCache, empty_cache
from glowbridge.frontend.pytorch.state.module_state import Tensors

TOKENS, EARLIER_TOKENS, LOGITS = "input_ids", "earlier_ids", "logits"


class DecoderStep(torch.nn.Module):
    """Maps the tokens and the `past_*` tensors to the logits and the `present_*` tensors.

    The block's last token is an input of its own, so that a step of one token has a fixed shape.
    """

    def __init__(self, model: PreTrainedModel, capacity: int) -> None:
        super().__init__()
        self.model, self.original_name = model, type(model).__name__
        self._capacity = capacity
        can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._arguments = {"logits_to_keep": 1} if can_skip_logits else {}

    def examples(self, earlier: int) -> Tensors:
        """Returns the inputs of a first step. One call with a `DynamicCache` gives their shapes."""
        token = torch.zeros((1, 1), dtype=torch.int64)
        cache = DynamicCache(config=self.model.config)
        self.model(input_ids=token, cache=cache, use_cache=True)
        tokens = {TOKENS: token} | ({EARLIER_TOKENS: token.repeat(1, earlier)} if earlier else {})
        return tokens | empty_cache(cache, self._capacity, self.original_name)

    def extremes(self, examples: Tensors, earlier: int) -> list[Tensors]:
        """Returns the inputs of a first token, and those of a whole block that fills the cache."""
        token, length = examples[TOKENS], torch.tensor([self._capacity - earlier - 1])
        return [
            examples | {EARLIER_TOKENS: token[:, :0]},
            examples | {EARLIER_TOKENS: token.repeat(1, earlier), "past_length": length},
        ]

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        tokens = torch.cat([inputs[key] for key in (EARLIER_TOKENS, TOKENS) if key in inputs], 1)
        cache = FixedCache(inputs, tokens.shape[1])
        with use_grouped_attention(self.model):
            result = self.model(
                input_ids=tokens,
                position_ids=cache.positions,
                cache=cache,
                use_cache=True,
                return_dict=True,
                **self._arguments,
            )
        return {LOGITS: result.logits[:, -1:], **cache.outputs()}

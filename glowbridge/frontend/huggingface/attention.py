"""The attention function that decoders are exported with, through `AttentionInterface`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from glowbridge.core.errors import ModelError

_NAME = "glowbridge"


@contextmanager
def use_grouped_attention(model: PreTrainedModel) -> Iterator[None]:
    """Switches the model's attention to ours, unless it predates `AttentionInterface`.

    It also tells transformers that it is being compiled, as `torch.export` would. Only then do some
    models keep the cache's length out of their shapes and their branches.
    """
    AttentionInterface.register(_NAME, grouped_query_attention)
    AttentionMaskInterface.register(_NAME, eager_mask)
    before = model.config._attn_implementation
    model.config._attn_implementation = _NAME if model._supports_attention_backend else before
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        model.config._attn_implementation = before
        torch.compiler._is_compiling_flag = was_compiling


def grouped_query_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Attention that doesn't repeat the keys and values for each query head.

    The query heads that share a key head become more rows of one matrix product.
    """
    if others.get("s_aux") is not None:
        raise ModelError(f"{type(module).__name__} uses attention sinks, which is not supported")
    # A trace would compute these fixed sizes from the tensors, with several nodes for each.
    key_heads, width = int(key.shape[1]), int(value.shape[3])
    group = int(query.shape[1]) // key_heads
    scores = _as_rows(query, group) @ key.transpose(-1, -2)
    scores = scores * (int(query.shape[3]) ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    for term in (position_bias, attention_mask):
        if term is not None:
            scores = scores + _as_rows(term, group)
    mixed = (torch.softmax(scores, dim=-1) @ value).reshape(key_heads, -1, group * width)
    return mixed.transpose(0, 1).reshape(1, -1, key_heads * group, width), None


def _as_rows(x: torch.Tensor, group: int) -> torch.Tensor:
    """Turns (1, heads or 1, tokens, n) into (1, key heads or 1, tokens * group, n)."""
    if group == 1:
        return x
    heads, columns = int(x.shape[1]), x.shape[3]
    key_heads = max(heads // group, 1)
    grouped = x.repeat(1, group, 1, 1) if heads == 1 else x
    rows = grouped.reshape(key_heads, group, -1, columns).transpose(1, 2)
    return rows.reshape(1, key_heads, -1, columns)

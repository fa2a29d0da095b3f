"""Exports a causal `PreTrainedModel` as one decoding step. The caller's model is left unchanged."""

import copy
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import UsageError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.causal.step import LOGITS, TOKENS, DecoderStep
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.frontend.pytorch.tracing import from_traced
from glowbridge.graph.source import Source
from glowbridge.options import DEFAULT_CAPACITY, ModelOptions


def from_causal_model(model: PreTrainedModel, options: ModelOptions) -> Source:
    """Exports the step, and keeps the model's uncached forward pass as the reference."""
    name, notices = type(model).__name__, []
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        notices.append(f"{name} is compiled and verified with its weights widened to float32.")
        model = copy.deepcopy(model)
        torch.nn.Module.float(model)
    step = DecoderStep(model, _capacity(model, options.capacity))
    with wrap_errors(f"{name} fails on one token"), eval_mode(model), quiet():
        examples = step.examples()
    source = from_traced(step, examples)

    def run_sequence(inputs: Arrays) -> dict[str, Array]:
        with wrap_errors(f"{name} fails on its inputs"), eval_mode(model), quiet():
            result = model(
                input_ids=torch.tensor(inputs[TOKENS]), use_cache=False, return_dict=True
            )
            return {LOGITS: result.logits.numpy(force=True)}

    all_notices = (*source.notices, *notices)
    return replace(source, run_sequence=run_sequence, notices=all_notices)


def _capacity(model: PreTrainedModel, capacity: int | None) -> int:
    """The number of tokens that the KV cache holds, which the model's positions limit."""
    limit: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if capacity is None:
        return min(limit or DEFAULT_CAPACITY, DEFAULT_CAPACITY)
    if limit and capacity > limit:
        raise UsageError(
            f"--capacity {capacity} is more than the {limit} positions that "
            f"{type(model).__name__} has; pass at most {limit}"
        )
    return capacity

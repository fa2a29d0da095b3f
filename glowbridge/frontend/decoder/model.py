"""Reads a `PreTrainedModel`, and leaves it as the caller had it."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from glowbridge.core.arrays import Array
from glowbridge.core.errors import UsageError
from glowbridge.frontend.decoder.step import LOGITS, TOKENS, Step
from glowbridge.frontend.failures import blame
from glowbridge.frontend.pytorch.borrowing import borrowed
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.frontend.pytorch.module import from_module
from glowbridge.graph.source import Source
from glowbridge.options import DEFAULT_CAPACITY, ModelOptions


def from_causal_model(model: PreTrainedModel, options: ModelOptions) -> Source:
    name, notices = type(model).__name__, []
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        notices.append(f"{name} is compiled and verified with its weights widened to float32.")
        model = copy.deepcopy(model)
        torch.nn.Module.float(model)
    step = Step(model, _capacity(model, options.capacity))
    with blame(f"{name} fails on one token"), borrowed(model), quiet():
        examples = step.examples()
    source = from_module(step, examples, options)

    def run_sequence(inputs: Mapping[str, Array]) -> dict[str, Array]:
        with blame(f"{name} fails on its inputs"), borrowed(model), quiet():
            result = model(
                input_ids=torch.tensor(inputs[TOKENS]), use_cache=False, return_dict=True
            )
            return {LOGITS: result.logits.numpy(force=True)}

    return replace(
        source, examples={}, run_sequence=run_sequence, notices=(*source.notices, *notices)
    )


def _capacity(model: PreTrainedModel, wanted: int | None) -> int:
    most: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if wanted is None:
        return min(most or DEFAULT_CAPACITY, DEFAULT_CAPACITY)
    if most and wanted > most:
        raise UsageError(
            f"--capacity {wanted} is more than the {most} positions that {type(model).__name__} "
            f"has; pass at most {most}"
        )
    return wanted

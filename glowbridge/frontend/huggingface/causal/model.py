"""Exports a causal `PreTrainedModel` as one decoding step. The caller's model is left unchanged."""

import copy
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import UsageError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.capacity import capacity_of
from glowbridge.frontend.huggingface.causal.step import EARLIER_TOKENS, LOGITS, TOKENS, DecoderStep
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.frontend.pytorch.tracing import from_traced
from glowbridge.graph.entry_points import mark_entry_points
from glowbridge.graph.length_marks import mark_ranges
from glowbridge.graph.source import Source
from glowbridge.options import Bounds, ModelOptions

_BLOCK = (
    64  # With this many tokens in a step, arithmetic sets the pace and not reading the weights.
)
_EARLIER = "earlier"  # the run-time length: how many tokens of a block come before its last


def from_causal_model(model: PreTrainedModel, options: ModelOptions) -> Source:
    """Exports the step, and keeps the model's uncached forward pass as the reference."""
    name, notices = type(model).__name__, []
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        notices.append(f"{name} is compiled and verified with its weights widened to float32.")
        model = copy.deepcopy(model)
        torch.nn.Module.float(model)
    capacity = capacity_of(model, options.capacity)
    step, earlier = DecoderStep(model, capacity), _block(options, capacity) - 1
    with wrap_errors(f"{name} fails on one token"), eval_mode(model), quiet():
        examples = step.examples(min(earlier, 2))
    source = from_traced(
        step, examples, {EARLIER_TOKENS: {1: _EARLIER}}, step.extremes(examples, earlier)
    )
    if earlier:
        mark_ranges(source.proto, {_EARLIER: Bounds(0, earlier)})
        state = [output.name for output in source.proto.graph.output if output.name != LOGITS]
        mark_entry_points(source.proto, {"prefill": state})

    def run_sequence(inputs: Arrays) -> dict[str, Array]:
        with wrap_errors(f"{name} fails on its inputs"), eval_mode(model), quiet():
            result = model(
                input_ids=torch.tensor(inputs[TOKENS]), use_cache=False, return_dict=True
            )
            return {LOGITS: result.logits.numpy(force=True)}

    all_notices = (*source.notices, *notices)
    return replace(source, run_sequence=run_sequence, notices=all_notices)


def _block(options: ModelOptions, capacity: int) -> int:
    """The most tokens in a step. It is below the capacity, so that a prompt can need `prefill`."""
    if options.quantize is None or options.quantize.mode != "int8":
        return min(options.block or _BLOCK, capacity - 1)
    # Samples of one token never show the causal mask, so its range would be wrong for a block.
    if options.block not in (None, 1):
        raise UsageError("--quantize int8 calibrates steps of one token; leave out --block")
    return 1

"""Exports an encoder-decoder, and records what its encoder takes and how its decoder starts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from glowbridge.bundle.generation import OLD_DEFAULT_LENGTH
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import ModelError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.capacity import capacity_of
from glowbridge.frontend.huggingface.folder import Folder
from glowbridge.frontend.huggingface.seq2seq.speech import LogMel, first_tokens, without_timestamps
from glowbridge.frontend.huggingface.seq2seq.step import CROSS, LOGITS, TOKENS, EncoderDecoderStep
from glowbridge.frontend.pytorch.eval_mode import eval_mode
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.frontend.pytorch.tracing import OpenAxes, from_traced
from glowbridge.graph.entry_points import mark_entry_points
from glowbridge.graph.source import Source
from glowbridge.options import Bounds, ModelOptions, TextOptions
from glowbridge.options.text import EncoderInput, Role

_IDS, _SAMPLES, _LENGTH = "input_ids", "samples", "seq"


def from_translator(model: Any, options: ModelOptions, folder: Folder) -> Source:
    """A model from text to text. The source's length is the run-time length `seq`."""
    tokenizer, generation = folder.tokenizer(), model.generation_config
    capacity = capacity_of(model, options.capacity, tokenizer and tokenizer.model_max_length)
    starts = (generation.decoder_start_token_id, generation.bos_token_id)
    if not isinstance(start := next((x for x in starts if x is not None), None), int):
        raise ModelError(
            f"{folder.path} doesn't name the one token that its decoder starts from. "
            "Set decoder_start_token_id in its generation_config.json"
        )
    if not generation.max_new_tokens and generation.max_length in (None, OLD_DEFAULT_LENGTH):
        generation.max_length = capacity  # Users want the whole translation.
    step = EncoderDecoderStep(model, _IDS, torch.nn.Identity(), capacity)
    # The trace is at the longest length, since a sliding window is left out of a shorter one.
    example = torch.zeros((1, capacity), dtype=torch.int64)
    source = _export(step, example, {_IDS: {1: _LENGTH}}, torch.tensor)
    text = _text_options(tokenizer, EncoderInput(_IDS, ((start,),)))
    return replace(source, text=text, dims={_LENGTH: Bounds(1, capacity)})


def from_speech_recognizer(model: Any, options: ModelOptions, folder: Folder) -> Source:
    """A model from audio to text, with its feature extractor built in."""
    features = LogMel(folder)
    capacity = capacity_of(model, options.capacity)
    rate = features.extractor.sampling_rate
    given = EncoderInput(_SAMPLES, first_tokens(model, options.language), rate)
    step = EncoderDecoderStep(model, _SAMPLES, features, capacity)
    source = _export(step, torch.zeros(1, features.extractor.n_samples), {}, features.original)
    return replace(source, text=_text_options(without_timestamps(folder.tokenizer()), given))


def _export(
    step: EncoderDecoderStep,
    example: torch.Tensor,
    open_axes: OpenAxes,
    original_features: Callable[[Array], torch.Tensor],
) -> Source:
    """Exports the step, and keeps the model's uncached forward pass as the reference."""
    model, name = step.model, step.original_name
    with wrap_errors(f"{name} fails on one token"), eval_mode(model), quiet():
        examples = step.examples(example)
    source = from_traced(step, examples, open_axes)
    outputs = [output.name for output in source.proto.graph.output]
    encoded = [output for output in outputs if output.startswith(CROSS)]
    decoded = [output for output in outputs if output not in encoded]
    mark_entry_points(source.proto, {"encoder": encoded, "decoder": decoded})

    def run_sequence(inputs: Arrays) -> dict[str, Array]:
        with wrap_errors(f"{name} fails on its inputs"), eval_mode(model), quiet():
            features, tokens = original_features(inputs[step.source]), torch.tensor(inputs[TOKENS])
            result = model(features, decoder_input_ids=tokens, use_cache=False, return_dict=True)
            return {LOGITS: result.logits.numpy(force=True)}

    return replace(source, run_sequence=run_sequence)


def _text_options(tokenizer: Any, given: EncoderInput) -> TextOptions:
    return TextOptions(tokenizer, inputs={TOKENS: Role("tokens")}, source=given)

"""Exports a model that reads a whole text in one call: an encoder, a classifier or a tagger.

The text's length is the run-time length `seq`, so nothing is padded and no mask is needed. With a
fixed `--dim seq=N` the model gets a mask as well.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.frontend.huggingface.capacity import capacity_of, check_positions, positions_of
from glowbridge.frontend.huggingface.folder import Folder, labels_of
from glowbridge.frontend.pytorch.tracing import from_traced
from glowbridge.graph.source import Source
from glowbridge.options import DEFAULT_CAPACITY, Bounds, ModelOptions, TextOptions
from glowbridge.options.text import Role, TextTask

LENGTH = "seq"
_ROLES = {"input_ids": "tokens", "attention_mask": "mask", "token_type_ids": "type-ids"}
_OUTPUTS = ("logits", "start_logits", "end_logits", "prediction_logits", "pred_boxes")
_HIDDEN_STATES = ("last_hidden_state", "pooler_output")

Tensors = dict[str, torch.Tensor]


def results_of(output: Any) -> Tensors:
    """The logits in a model's output or, if it has no head, its hidden states."""
    found = ({k: output[k] for k in names if k in output} for names in (_OUTPUTS, _HIDDEN_STATES))
    return next(filter(None, found), {})


@dataclass(frozen=True)
class Encoder:
    """A loaded model, and what its folder says about texts."""

    model: Any
    tokenizer: Any  # one of transformers, or None
    task: TextTask | None = None
    truncates: bool = False  # Whether the folder's library cuts a text to the tokenizer's limit.
    # It turns the hidden states and the mask into the outputs, in place of the model's own.
    head: Callable[[torch.Tensor, torch.Tensor], Tensors] | None = None


def from_encoder(model: Any, options: ModelOptions, folder: Folder) -> Source:
    """A base model, or one with a head that has no method of its own."""
    return export_encoder(Encoder(model, folder.tokenizer()), options)


def from_classifier(model: Any, options: ModelOptions, folder: Folder) -> Source:
    # The CrossEncoder of sentence-transformers truncates, and leaves one of these in its folders.
    marks = {"sentence_transformers", "sbert_ce_default_activation_function"}
    truncates = not marks.isdisjoint(folder.settings) or (folder.path / "modules.json").exists()
    encoder = Encoder(model, folder.tokenizer(), TextTask("classify", "logits"), truncates)
    return replace(export_encoder(encoder, options), labels=labels_of(model.config))


def from_tagger(model: Any, options: ModelOptions, folder: Folder) -> Source:
    encoder = Encoder(model, folder.tokenizer(), TextTask("tag", "logits"))
    return replace(export_encoder(encoder, options), labels=labels_of(model.config))


def export_encoder(encoder: Encoder, options: ModelOptions) -> Source:
    model, tokenizer = encoder.model, encoder.tokenizer
    if model.main_input_name != "input_ids":
        raise ModelError(
            f"{type(model).__name__} takes {model.main_input_name}, and not text. Load it in "
            "Python, and pass it to glowbridge.compile with example inputs"
        )
    limits = (positions_of(model), tokenizer and tokenizer.model_max_length)
    limit = min(filter(None, limits), default=DEFAULT_CAPACITY)
    size = _length(model, options, limit)
    most = size.high if isinstance(size, Bounds) else size
    names = ["input_ids", *["attention_mask"] * isinstance(size, int)]
    names += ["token_type_ids"] * _takes_type_ids(model, tokenizer)
    # The trace is at the longest length, since a sliding window is left out of a shorter one.
    examples = {name: _example(name, most, encoder) for name in names}
    axes = {name: {1: LENGTH} for name in names}
    source = from_traced(_WholeText(encoder), examples, axes)
    notices = list(source.notices)
    if most < limit:
        notices.append(f"the model can take up to {limit:,} tokens, with --capacity {limit}.")
    # Cutting a text that the library would read whole would give another result.
    is_cut = encoder.truncates and limit <= most
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        kind, tokenizer = type(tokenizer).__name__, None
        notices.append(f"the bundle takes token ids, and no text: {kind} has no tokenizer.json.")
    text = TextOptions(
        tokenizer,
        truncate=tokenizer.truncation_side if is_cut and tokenizer is not None else None,
        inputs={name: Role(_ROLES[name]) for name in names},
        task=encoder.task,
    )
    return replace(source, text=text, dims={LENGTH: size}, notices=tuple(notices))


class _WholeText(torch.nn.Module):
    """Calls the model with the inputs that the bundle has, and keeps only its results."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.head = encoder.model, encoder.head
        self.original_name = type(self.model).__name__
        self.model.config.use_cache = False
        self._is_causal = any(getattr(part, "is_causal", False) for part in self.model.modules())

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        if self._is_causal:  # Without a mask, it would search the positions for packed sequences.
            inputs["attention_mask"] = mask
        output = self.model(
            **inputs, return_dict=True, output_hidden_states=False, output_attentions=False
        )
        if self.head is None:
            return results_of(output)
        return self.head(output.last_hidden_state, mask)


def _length(model: Any, options: ModelOptions, limit: int) -> int | Bounds:
    """The text's length: from `--dim` or `--capacity`, or else up to the folder's `limit`."""
    size = options.dims.get(LENGTH)
    if options.shapes:
        raise UsageError(
            f"the inputs of {type(model).__name__} are known, so leave out --shape. Pass "
            f"--capacity N for texts of up to N tokens, or --dim {LENGTH}=N to pad each to N"
        )
    if size is not None and options.capacity is not None:
        raise UsageError(f"--capacity and --dim {LENGTH} both give the text's length; keep one")
    if size is None:
        return Bounds(1, capacity_of(model, options.capacity, limit))
    check_positions(
        model, size.high if isinstance(size, Bounds) else size, f"--dim {LENGTH}={size}"
    )
    return size


def _takes_type_ids(model: Any, tokenizer: Any) -> bool:
    """Whether `model(**tokenizer(text, pair))` would give the model type ids that it can use."""
    return (
        "token_type_ids" in inspect.signature(model.forward).parameters
        and getattr(model.config, "type_vocab_size", 2) > 1
        and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names)
    )


def _example(name: str, length: int, encoder: Encoder) -> torch.Tensor:
    example = torch.full((1, length), int(name == "attention_mask"))
    end = getattr(encoder.model.config, "eos_token_id", None)
    if name == "input_ids" and isinstance(end, int):
        example[0, -1] = end  # Some classifiers read their result at the end token.
    return example

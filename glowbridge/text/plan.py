"""Works out how a model takes text: its inputs' roles, its padding and its special tokens.

The result becomes the manifest's `text` entry, and `codegen.py` renders the loader from it.
"""

from dataclasses import dataclass, replace

import numpy as np

from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.bundle.text import Text
from glowbridge.core.arrays import Array
from glowbridge.core.errors import UsageError
from glowbridge.graph.decoders import earlier_tokens
from glowbridge.options import TextOptions
from glowbridge.options.text import Role, TextTask
from glowbridge.text.auxiliary_inputs import infer_roles, with_type_ids
from glowbridge.text.chat.probing import plan_chat
from glowbridge.text.chat.tables import ChatTables
from glowbridge.text.encoder_decoder import Bindings, Encoder, bind_inputs, check_padding_is_unread
from glowbridge.text.feeder import Roles, TokenBlock
from glowbridge.text.generation_config import plan_generation
from glowbridge.text.padding import LengthPlanner, LengthPolicy
from glowbridge.text.probe import Probe
from glowbridge.text.reference_model import ReferenceModel
from glowbridge.text.special_tokens import SpecialTokens
from glowbridge.text.token_io import blocked, find_scores, find_tokens, role_flag
from glowbridge.text.tokenizer import Vocabulary
from glowbridge.text.tokenizer.post_processor import Template, template_of

_SUM_TOLERANCE = 0.05  # A quantized softmax sums to 1 only roughly.


@dataclass(frozen=True)
class TextPlan:
    """The manifest's `text` entry, and the other facts that the loader is rendered from."""

    text: Text
    length: int  # the tokens in one call
    template: Template
    bindings: Bindings
    chat: ChatTables | None = None


def plan_text(
    manifest: Manifest,
    original: ReferenceModel,
    options: TextOptions,
    vocabulary: Vocabulary,
    encoder: Encoder | None,
) -> TextPlan:
    """Probes the model and returns its plan. Raises for anything that probing can't settle."""
    stated = options.inputs
    special = SpecialTokens(options, vocabulary, original)
    feeder = find_tokens(manifest, original, vocabulary, stated)
    scores = find_scores(manifest, original.network, feeder, vocabulary.size)
    if encoder and not scores:
        cause = "it needs state, and an output with a score for each token"
        raise blocked("the decoder", cause, "Export one step of it")
    streams = scores is not None or (feeder.length == 1 and bool(manifest.states))
    own_template = template_of(vocabulary.tokenizer)
    template = own_template.extended(special.given_start, None if scores else special.given_end)
    if streams:
        _check_streaming(manifest, options)

    source = options.source
    if source:
        feeder = replace(feeder, fixed={**feeder.fixed, **_blank_source(manifest, options)})
    bindings = bind_inputs(encoder, manifest, feeder.tokens, stated) if encoder else {}
    _check_stated_state(manifest, stated, bindings)
    if encoder:
        given = encoder.sample_inputs(bindings, feeder.tensors)
        feeder = replace(feeder, fixed={**feeder.fixed, **given})
    others = [t for t in manifest.inputs if t.name not in {feeder.tokens, *feeder.fixed}]
    pads = list(special.pads()) if others or not streams else []
    probe = Probe(original, feeder, vocabulary, template, pads)
    if not streams and not manifest.steps:
        _check_room(probe)
    roles = infer_roles(probe, others, stated)
    if encoder:
        check_padding_is_unread(encoder, bindings, probe, roles)

    pairs = False
    if not streams:
        roles, pairs = with_type_ids(probe, roles, stated)
    planner = LengthPlanner(probe, roles, options, special)
    lengths = LengthPolicy() if streams else planner.plan(manifest)
    if lengths.max_length:
        _check_room(probe)
    stops = special.stops() if scores else []
    if encoder and not stops and options.end_token is None:
        raise UsageError(
            "nothing names the token that ends a translation; pass --end-token TOKEN, "
            "or --end-token '' if there is none"
        )
    generation = plan_generation(options, vocabulary, original, stops) if scores else None
    if generation and scores and _are_probabilities(probe, roles, scores):
        generation = generation.model_copy(update={"probabilities": True})
    is_causal = scores is not None and encoder is None and source is None
    chat = plan_chat(options.chat_template, vocabulary) if is_causal else None
    if generation and chat:
        generation = generation.model_copy(update={"chat": chat.chat})
    from_encoder = {name: Role("encoder", source.name) for name, source in bindings.items()}
    text = Text(
        vocabulary=vocabulary.size,
        tokens=feeder.tokens,
        length=lengths.max_length,
        generates=scores is not None,
        stop_token=next(iter(stops), None),
        encoder=encoder.manifest.name if encoder else None,
        inputs={name: str(role) for name, role in (roles | from_encoder).items()},
        stated=tuple(sorted(stated)),
        one_hot=feeder.one_hot,
        earlier_tokens=earlier_tokens(original.network),
        padding=lengths.padding,
        truncation=lengths.truncation,
        shortest=lengths.min_length,
        pairs=pairs and lengths.max_length is not None,
        task=_task_of(options, manifest),
        scores=scores.name if scores else None,
        other_stop_tokens=tuple(stops[1:]),
        first_token=special.first(own_template) if encoder else None,
        source=source,
        generation=generation,
    )
    return TextPlan(text, feeder.length, template, bindings, chat.tables if chat else None)


def _blank_source(manifest: Manifest, options: TextOptions) -> dict[str, Array]:
    """An input for the encoder of a whole encoder-decoder, with which to probe its decoder."""
    assert options.source is not None
    tensor = next((t for t in manifest.inputs if t.name == options.source.name), None)
    is_open = tensor is not None and (tensor.lengths or options.source.sampling_rate)
    if tensor is None or not is_open or len(manifest.entry_points) != 2:
        raise UsageError(
            "an encoder-decoder takes text only as a whole, at its true length. Leave out "
            "--const, a fixed --dim, --input-tensor and --output-tensor; --capacity N sets a limit"
        )
    if options.encoder or options.start_token:
        raise UsageError(
            "this model has its own encoder and first token; leave out --encoder and --start-token"
        )
    return {tensor.name: np.zeros(tensor.shape, tensor.dtype)}


def _task_of(options: TextOptions, manifest: Manifest) -> TextTask | None:
    """The folder's task, unless its output was cut away or quantized."""
    floats = {tensor.name for tensor in manifest.outputs if tensor.dtype == "float32"}
    return options.task if options.task and options.task.output in floats else None


def _check_streaming(manifest: Manifest, options: TextOptions) -> None:
    """Checks a model that reads a text of any length, step by step."""
    if not manifest.streamable and any(state.lifted for state in manifest.states):
        raise blocked(
            "the model",
            "it mixes positions outside its recurrent layers, so it can't go token by token",
            "Export it with all of its state as inputs and outputs, or pass --no-state",
        )
    if options.pad not in (None, "none") or options.truncate:
        raise UsageError(
            "this model reads a text of any length in steps; leave out --pad and --truncate"
        )


def _check_stated_state(manifest: Manifest, stated: Roles, bindings: Bindings) -> None:
    """Raises if `--text-input` gives a state input a role that state can't have."""
    for state in manifest.states:
        role = stated.get(state.input)
        is_reset = role == Role("zeros") and state.reset_offset is None
        if role and state.input not in bindings and not is_reset:
            raise UsageError(
                f"{role_flag(state.input, role)}: that input is state, which starts from its "
                "reset value or from an encoder"
            )


def _check_room(probe: Probe) -> None:
    """Raises if the special tokens alone fill the compiled length."""
    tokens, length = probe.feeder.tokens, probe.feeder.length
    if length <= len(probe.template.ids):
        cause = f"a length of {length} leaves no room beside the special tokens"
        remedy = f"Pass a longer one, such as --shape {tokens}=1x128"
        if probe.feeder.tensors[tokens].lengths:
            remedy = "Give --capacity, or the range in --dim, a larger number"
        raise blocked(f"input {tokens!r}", cause, remedy)


def _are_probabilities(probe: Probe, roles: Roles, scores: Tensor) -> bool:
    """Whether the scores sum to 1.

    This is tested by running, since a softmax has many forms, such as `exp(log_softmax(x))`.
    """
    length = probe.feeder.length
    for _ in range(3):  # A few random texts rule out a sum of 1 by chance.
        rows = probe.run(TokenBlock.of(probe.draw(length)), roles)[scores.name].reshape(length, -1)
        if (rows < 0).any() or not (abs(rows.sum(axis=1) - 1) < _SUM_TOLERANCE).all():
            return False
    return True

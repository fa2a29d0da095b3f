"""Finds the input that takes the token ids, and the output that scores the next token.

It also checks that the vocabulary fits the model's embedding.
"""

import shlex
from collections.abc import Collection, Sequence

import numpy as np

from glowbridge.bundle.compiled import aligned
from glowbridge.bundle.manifest import Manifest, RunTimeLength, Tensor
from glowbridge.core.errors import BlockedError, Blocker, UsageError
from glowbridge.core.strings import listing
from glowbridge.graph.decoders import no_earlier_tokens
from glowbridge.graph.network import Network
from glowbridge.options.text import Role
from glowbridge.text.feeder import Feeder, Roles
from glowbridge.text.graph_queries import embedding_rows, looks_up_own_choice
from glowbridge.text.reference_model import ReferenceModel
from glowbridge.text.tokenizer import Vocabulary

# An embedding may have 1% more rows than there are tokens, rounded up to a multiple of this.
_EMBEDDING_PADDING = 128
_MOST_RESERVED_ROWS = 1024


def blocked(subject: str, cause: str, remedy: str) -> BlockedError:
    """An error that holds a single blocker."""
    return BlockedError([Blocker(subject, cause, remedy)])


def role_flag(name: str, role: object) -> str:
    """The `--text-input` flag that gives an input this role, quoted for a shell."""
    return f"--text-input {shlex.quote(f'{name}={role}')}"


def find_tokens(
    manifest: Manifest, original: ReferenceModel, vocabulary: Vocabulary, stated: Roles
) -> Feeder:
    """Finds the token input, and returns a feeder for it with the state at its reset value."""
    network, tensors = original.network, {tensor.name: tensor for tensor in manifest.inputs}
    for name in stated.keys() - tensors.keys():
        raise UsageError(
            f"{role_flag(name, stated[name])}: there is no input {name!r}; "
            f"the inputs are {listing(map(repr, tensors))}"
        )
    resets = {state.input: state.reset for state in network.states} | no_earlier_tokens(network)
    free = [t for t in manifest.inputs if t.name not in resets and t.dtype != "float16"]
    for tensor in (tensor for tensor in free if tensor.scale):
        cause = "a text bundle can't fill a quantized input"
        raise blocked(f"input {tensor.name!r}", cause, "Leave out --int8-io, or keep it a float")
    candidates = [t for t in free if stated.get(t.name) == Role("tokens")]
    unstated = [tensor for tensor in free if tensor.name not in stated]
    candidates = candidates or _token_inputs(unstated, original, vocabulary)
    if not candidates and looks_up_own_choice(network):
        raise blocked(
            "the model",
            "no input takes token ids, as it picks each token itself and looks that up",
            "Compile one step of its loop, which takes a token and the state and returns the "
            "scores and the next state, or leave out --tokenizer",
        )
    tokens = _only(candidates, vocabulary)
    rows = embedding_rows(network, tokens.name)
    one_hot = rows is None and _is_one_hot(tokens, vocabulary)
    feeder = Feeder(tensors, tokens.name, one_hot, network.stream_axes, resets)
    shape = tokens.shape[:-1] if one_hot else tokens.shape
    time = network.stream_axes.get(tokens.name)
    if feeder.length != (max(shape, default=1) if time is None else tokens.shape[time]):
        raise _shape_error(feeder, "it holds a batch, and a text bundle takes one text")
    _check_fit(vocabulary, rows or vocabulary.size, None if one_hot else tokens)
    return feeder


def token_lengths(manifest: Manifest, inputs: Collection[str]) -> list[RunTimeLength]:
    """The run-time lengths of these inputs, which the loader sets to the number of tokens."""
    names = {name for t in manifest.inputs if t.name in inputs for name in t.lengths.values()}
    return [length for length in manifest.lengths if length.name in names]


def find_scores(manifest: Manifest, network: Network, feeder: Feeder, size: int) -> Tensor | None:
    """The output that scores the next token, or None if the model can't generate.

    `size` is the size of the vocabulary.
    """
    carried = {state.output for state in manifest.states}
    widths = {size, embedding_rows(network, feeder.tokens) or size}
    matching = [
        tensor
        for tensor in manifest.outputs
        if tensor.name not in carried
        and tensor.dtype == "float32"
        and widths.intersection(squeezed_shape(tensor)[-1:])
    ]
    if not manifest.states or not matching:
        return None
    # The graph can't say which of several such outputs was trained to predict.
    scores, *others = [tensor for tensor in matching if "logit" in tensor.name.lower()] or matching
    if others:
        names = " and ".join(repr(tensor.name) for tensor in (scores, *others))
        cause = "each could be the scores of the next token"
        raise blocked(f"outputs {names}", cause, "Export the model with one named logits")
    length = feeder.length
    if length > 1 and not (manifest.streamable and squeezed_shape(scores)[:-1] == [length]):
        raise _shape_error(feeder, f"the model can't score each of its {length} tokens in turn")
    return scores


def _token_inputs(
    inputs: Sequence[Tensor], original: ReferenceModel, vocabulary: Vocabulary
) -> list[Tensor]:
    """The inputs that could take the tokens, by the strongest kind of evidence that any has."""
    rows = {t.name: found for t in inputs if (found := embedding_rows(original.network, t.name))}
    matching = [tensor for tensor in inputs if _fits(vocabulary, rows.get(tensor.name, 0))]
    required = _required(matching, inputs, original) if len(matching) > 1 else matching
    return (
        [tensor for tensor in required if rows[tensor.name] == vocabulary.size]
        or required
        or [t for t in inputs if t.name not in rows and _is_one_hot(t, vocabulary)]
        or [t for t in inputs if rows.get(t.name, 0) == max(rows.values(), default=None)]
        or [tensor for tensor in inputs if "int" in tensor.dtype]
    )


def _required(
    candidates: Sequence[Tensor], inputs: Sequence[Tensor], original: ReferenceModel
) -> list[Tensor]:
    """The candidates that the model can't run without. The tokens are never optional."""
    arrays = {tensor.name: np.ones(tensor.shape, tensor.dtype) for tensor in inputs}
    arrays |= {state.input: state.reset for state in original.network.states}

    def runs_without(name: str) -> bool:
        return original.try_run({k: x for k, x in arrays.items() if k != name}) is not None

    return [tensor for tensor in candidates if not runs_without(tensor.name)] or list(candidates)


def _only(candidates: Sequence[Tensor], vocabulary: Vocabulary) -> Tensor:
    if not candidates:
        raise blocked(
            "the model",
            f"no input takes token ids, or one-hot rows for a vocabulary of {vocabulary.size}",
            "Make the token ids an input, or give --tokenizer the file that it was trained with",
        )
    if len(candidates) > 1:
        raise blocked(
            f"inputs {listing(repr(tensor.name) for tensor in candidates)}",
            "each could take the tokens",
            f"Name the one that does, as in {role_flag(candidates[0].name, 'tokens')}",
        )
    return candidates[0]


def _is_one_hot(tensor: Tensor, vocabulary: Vocabulary) -> bool:
    return "int" not in tensor.dtype and tensor.shape[-1:] == (vocabulary.size,)


def squeezed_shape(tensor: Tensor) -> list[int]:
    """The tensor's shape without its axes of length 1."""
    return [size for size in tensor.shape if size != 1]


def _shape_error(feeder: Feeder, cause: str) -> BlockedError:
    tokens = feeder.tensors[feeder.tokens]
    row = tokens.shape[-1:] if feeder.one_hot else ()
    single = "x".join(map(str, [1] * (len(tokens.shape) - len(row)) + [*row]))
    remedy = (
        f"Pass --shape {tokens.name}={single} (for an encoder, a batch of 1 and its length); "
        "if the file fixes the shape, export the model again with that one"
    )
    return blocked(f"input {tokens.name!r} of shape {tokens.shape}", cause, remedy)


def _fits(vocabulary: Vocabulary, rows: int) -> bool:
    """Whether an embedding of `rows` fits the vocabulary.

    Hugging Face models often have spare rows. A large gap more likely means that this is another
    model's tokenizer, unless it was saved with a configuration that has this many rows.
    """
    size = vocabulary.size
    if vocabulary.plain:
        return rows == size
    spare = min(size // 2, _MOST_RESERVED_ROWS + size // 100)
    most = aligned(size + spare, _EMBEDDING_PADDING)
    return size <= rows and (rows <= most or rows == vocabulary.model_rows)


def _check_fit(vocabulary: Vocabulary, rows: int, ids: Tensor | None) -> None:
    remedy = "Give --tokenizer the file that the model was trained with, special tokens included"
    tokenizer, size = vocabulary.tokenizer, vocabulary.size
    if not _fits(vocabulary, rows):
        cause = f"its embedding has {rows} rows"
        if not vocabulary.plain and rows > size:
            remedy += (
                ". If this is the one, save it as tokenizer.json beside a config.json whose "
                f"vocab_size is {rows}"
            )
        elif not vocabulary.plain and tokenizer.get_vocab_size(with_added_tokens=False) <= rows:
            cause += f", and none for the added token {tokenizer.id_to_token(size - 1)!r:.60}"
            remedy = f"Remove the added tokens with ids from {rows} up, or resize the embedding"
    elif ids and "int" in ids.dtype and size - 1 > np.iinfo(ids.dtype).max:
        cause = f"its input is {ids.dtype}"
    else:
        return
    subject = f"the vocabulary of {size} tokens in {vocabulary.name}"
    raise blocked(subject, f"it doesn't fit the model: {cause}", remedy)

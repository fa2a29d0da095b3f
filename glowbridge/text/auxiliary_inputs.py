"""Infers the role of each input beside the token ids: a mask, positions, type ids or a length.

The evidence is the graph, and runs of the original model. Names are never used, since `mask` may
mark either the text or the padding, and `pos` may be parts of speech.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from glowbridge.bundle.manifest import Tensor
from glowbridge.core.errors import BlockedError, Blocker, UsageError
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.options.text import Role, Side
from glowbridge.text.feeder import Roles, TokenBlock
from glowbridge.text.graph_queries import embedding_rows, embeddings_are_summed, is_read
from glowbridge.text.probe import Probe
from glowbridge.text.reference_model import LOOSE_RTOL, TIGHT_RTOL, max_error, relative_errors
from glowbridge.text.token_io import role_flag

_ZEROS = Role("zeros")
_MASKS = (Role("mask"), Role("padding-mask"))
# The finite value is for causal models, where a row of minus infinities would give NaN.
_ADDITIVE_MASKS = (Role("additive-mask"), Role("additive-mask", "-1e9"))
_LENGTHS = (Role("length"), Role("last-index"))
_SIDES: tuple[Side, ...] = ("right", "left")
_MAX_MASKS = 3  # The number of combinations to try is exponential in this.
# Equal labels are weak evidence, so a model that outputs labels is compared on this many texts.
_TEXTS_FOR_LABELS = 24
_SEGMENTS = 2  # A tokenizer's type ids tell the two texts of a pair apart.
_PER_TOKEN_CHOICES = (
    "mask (1 at the text), padding-mask (1 at padding), additive-mask (0 at the text, -inf at "
    "padding), positions:FIRST or zeros"
)


def infer_roles(probe: Probe, tensors: Sequence[Tensor], stated: Roles) -> dict[str, Role]:
    """Returns a role for each of `tensors`, or raises. `stated` holds those from `--text-input`."""
    roles = {t.name: _validated(probe, t, stated[t.name]) for t in tensors if t.name in stated}
    roles |= {t.name: _ZEROS for t in tensors if not is_read(probe.network, t.name)} | roles
    unknown = [tensor for tensor in tensors if tensor.name not in roles]
    masks = _find_masks(probe, unknown, roles)
    # Inputs that are still unknown are filled with zeros while another is examined.
    assumed = dict.fromkeys((tensor.name for tensor in unknown), _ZEROS) | roles | masks
    unresolved = []
    # Masks come last, since a module without its mask may infer more from its positions.
    for tensor in sorted(unknown, key=lambda tensor: tensor.name in masks):
        role = _resolve_role(probe, tensor, assumed, masks.get(tensor.name))
        if role is None:
            unresolved.append(tensor)
        else:
            assumed[tensor.name] = role
    if unresolved:
        raise BlockedError(_unresolved_error(probe, tensor) for tensor in unresolved)
    return {tensor.name: assumed[tensor.name] for tensor in tensors}


def with_type_ids(probe: Probe, roles: Roles, stated: Roles) -> tuple[dict[str, Role], bool]:
    """Gives a pair's type ids to the inputs that pick its embeddings, and get zeros for one text.

    It also returns whether the model can take a pair. That is not known if another input that gets
    zeros may stand for the type ids.
    """
    layout = None if probe.vocabulary.plain else probe.template.pair
    if layout is None or not any(type_id for _, type_id in layout):
        return dict(roles), layout is not None
    zeros = [k for k, role in roles.items() if role == _ZEROS and k not in stated]
    rows = {k: count for k in zeros if (count := embedding_rows(probe.network, k) or 0) > 1}
    typed = [name for name in rows if _holds_type_ids(probe, probe.feeder.tensors[name])]
    if len(typed) != len(rows) or len(typed) > 1:
        return dict(roles), False
    return {**roles, **dict.fromkeys(typed, Role("type-ids"))}, True


def _validated(probe: Probe, tensor: Tensor, role: Role) -> Role:
    """Returns a role that the user stated, after checking that it fits the input."""
    length, flag = probe.feeder.length, role_flag(tensor.name, role)
    size = 1 if role.is_scalar else length
    rows = embedding_rows(probe.network, tensor.name) or math.inf
    if role.kind == "encoder":
        raise UsageError(f"{flag} needs --encoder DIR")
    if role != _ZEROS and math.prod(tensor.shape) != size:
        raise UsageError(f"{flag} fills {size} values, but the input has the shape {tensor.shape}")
    if role != _ZEROS and role not in _MASKS and tensor.dtype == "bool":
        raise UsageError(f"{flag} can't fill an input of type bool")
    if tensor.dtype == "float16" or (role.kind == "additive-mask" and "float" not in tensor.dtype):
        raise UsageError(f"{flag} can't fill an input of type {tensor.dtype}")
    if role.kind == "positions" and int(role.argument) + length > rows:
        raise UsageError(f"{flag}: {length} positions from there don't fit its {rows} embeddings")
    return role


def _mask_roles(probe: Probe, tensor: Tensor) -> Sequence[Role]:
    """The roles in which an input of this type and shape could mark the padding."""
    size = math.prod(tensor.shape)
    if tensor.dtype == "float16" or embedding_rows(probe.network, tensor.name):
        return ()
    if size == probe.feeder.length:
        return (*_MASKS, *_ADDITIVE_MASKS) if "float" in tensor.dtype else _MASKS
    return _LENGTHS if size == 1 and tensor.dtype != "bool" else ()


def _find_masks(probe: Probe, unknown: Sequence[Tensor], known: Roles) -> dict[str, Role]:
    """Searches for mask and length roles that hide the padding, but not the text."""
    choices = {t.name: roles for t in unknown if (roles := _mask_roles(probe, t))}
    if not probe.samples or len(choices) > _MAX_MASKS:
        return {}
    assumed = dict.fromkeys((tensor.name for tensor in unknown), _ZEROS) | dict(known)
    for count in range(len(choices), 0, -1):
        for names in itertools.combinations(choices, count):
            for chosen in itertools.product(*(choices[name] for name in names)):
                masks = dict(zip(names, chosen, strict=True))
                if any(_are_masks(probe, assumed | masks, names, side) for side in _SIDES):
                    return masks
    return {}


def _are_masks(probe: Probe, roles: Roles, names: Sequence[str], side: Side) -> bool:
    with suppress(RunError):
        return (
            probe.ignores_padding(roles, side)
            and probe.reads_text(roles, side)
            and all(_has_effect(probe, roles, name, names, side) for name in names)
        )
    return False


def _has_effect(probe: Probe, roles: Roles, name: str, masks: Sequence[str], side: Side) -> bool:
    """Whether the input `name` is what hides the padding.

    A causal model ignores padding on the right whatever an input holds, which proves nothing. So
    the padding has to reach more of the outputs when this input doesn't mark it: either with the
    other masks marking it or, since they may do the same job, without them.
    """

    def affected(blocks: Sequence[TokenBlock], unmasked: set[str]) -> int:
        """Counts the output elements that differ between the two paddings."""
        first, second = (probe.run(each, roles, unmasked) for each in blocks)
        errors = (relative_errors(first[key], second[key]) for key in first)
        return sum(int(np.count_nonzero(error > TIGHT_RTOL)) for error in errors)

    return any(
        affected(blocks, others | {name}) > affected(blocks, others)
        for blocks in (sample.padded(side) for sample in probe.samples)
        for others in (set(), set(masks) - {name})
    )


def _resolve_role(probe: Probe, tensor: Tensor, assumed: Roles, mask: Role | None) -> Role | None:
    """Finds the role that gives the same result as leaving the input out, or None.

    A module can often run without an optional argument, and then shows what its default is. If it
    can't, the input is the `mask` that was found for it, or type ids if the graph shows that.
    """
    feeder, others = probe.feeder, {k: role for k, role in assumed.items() if k != tensor.name}
    candidates = [mask] if mask else list(_default_roles(probe, tensor))
    errors = dict.fromkeys(candidates, 0.0)
    for _ in range(_TEXTS_FOR_LABELS if probe.original.outputs_labels and not mask else 1):
        block = TokenBlock.of(probe.draw(feeder.length))
        default = probe.original.try_run(feeder.inputs(block, others))
        if default is None:
            return mask or (_ZEROS if _holds_type_ids(probe, tensor) else None)
        results = {}
        for role in errors:
            with suppress(RunError):
                results[role] = probe.run(block, others | {tensor.name: role})
        errors = {role: max(errors[role], max_error(default, results[role])) for role in results}
        errors = {role: error for role, error in errors.items() if error <= LOOSE_RTOL}
    best = min(errors, key=errors.__getitem__, default=None)
    # If two roles give the same labels but different scores, the input is ambiguous.
    differences = (max_error(results[best], results[role]) for role in errors if best)
    return best if max(differences, default=0) <= 2 * LOOSE_RTOL else None


def _default_roles(probe: Probe, tensor: Tensor) -> Iterator[Role]:
    """Yields the roles that the default of an optional input could have."""
    # With one token per call, position 0 can't be told from zeros.
    if math.prod(tensor.shape) != probe.feeder.length or probe.feeder.length == 1:
        return
    if embedding_rows(probe.network, tensor.name):
        yield _ZEROS
    if tensor.dtype not in ("bool", "float16"):
        # RoBERTa and similar models count positions from the padding token's id plus one.
        firsts = dict.fromkeys((0, 1, 2, *(pad + 1 for pad in probe.pads)))
        yield from (Role("positions", str(first)) for first in firsts)


def _holds_type_ids(probe: Probe, tensor: Tensor) -> bool:
    """Whether the input picks one of two embeddings to add to the token's.

    One text uses the first.
    """
    network, feeder = probe.network, probe.feeder
    return (
        math.prod(tensor.shape) == feeder.length
        and (embedding_rows(network, tensor.name) or math.inf) <= _SEGMENTS
        and embeddings_are_summed(network, feeder.tokens, tensor.name)
    )


def _unresolved_error(probe: Probe, tensor: Tensor) -> Blocker:
    """Explains why an input's role is unknown, and which flags would settle it."""
    name = tensor.name
    otherwise = (
        f"fix it with --const {name}=VALUE, carry it with --state {name}=OUTPUT, "
        "or fill it with --encoder DIR"
    )
    if rows := embedding_rows(probe.network, name):
        cause = f"it indexes {rows} embeddings, and nothing shows what they stand for"
        remedy = (
            f"For positions, pass {role_flag(name, 'positions:0')}, or positions:2 where they "
            f"start past a padding id of 1, as in RoBERTa; for type ids, {role_flag(name, 'zeros')}"
        )
    elif roles := _mask_roles(probe, tensor):
        cause = "running the model doesn't show what it means"
        choices = "length or last-index" if roles == _LENGTHS else _PER_TOKEN_CHOICES
        remedy = f"Say so with {role_flag(name, 'ROLE')}, where ROLE is {choices}"
    else:
        cause = f"it is no mask, type, position or length of the tokens in {probe.feeder.tokens!r}"
        return Blocker(f"input {name!r}", cause, otherwise[0].upper() + otherwise[1:])
    return Blocker(f"input {name!r}", cause, f"{remedy}; otherwise {otherwise}")

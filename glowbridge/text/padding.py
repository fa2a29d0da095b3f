"""Decides how a text that is shorter or longer than the compiled length is padded or truncated.

Padding is used only if the user or the tokenizer asks for it, or if probing shows that it doesn't
change the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NoReturn

from glowbridge.bundle.compiled import aligned
from glowbridge.bundle.manifest import Manifest, RunTimeLength
from glowbridge.bundle.text import NO_TOKEN, Padding
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import UsageError
from glowbridge.core.strings import format_shape
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.options import TextOptions
from glowbridge.options.text import Side
from glowbridge.text.feeder import Roles, TokenBlock, strip_padding
from glowbridge.text.graph_queries import compared_ids, embedding_rows
from glowbridge.text.probe import Probe, Sample
from glowbridge.text.reference_model import LOOSE_RTOL, TIGHT_RTOL, max_error, with_other_embedding
from glowbridge.text.special_tokens import SpecialTokens
from glowbridge.text.token_io import blocked, token_lengths

# An unmasked padding's effect must stay below this fraction of the effect of changing the text.
_MAX_PADDING_EFFECT = 0.01


@dataclass(frozen=True)
class LengthPolicy:
    """How a bundle handles a text's length. By default, a text of any length is fed in steps."""

    max_length: int | None = None
    padding: Padding | None = None
    truncation: Side | None = None
    min_length: int | None = None  # It is set where the length is a run-time length.


class LengthPlanner:
    """Chooses the policy for a bundle that takes several tokens per call and doesn't generate."""

    def __init__(self, probe: Probe, roles: Roles, options: TextOptions, special: SpecialTokens):
        self._probe, self._roles, self._options, self._special = probe, roles, options, special
        self._tokenizer, self._length = probe.vocabulary.tokenizer, probe.feeder.length
        self._size = probe.vocabulary.size

    def plan(self, manifest: Manifest) -> LengthPolicy:
        steps, length = manifest.steps, self._length
        if open_lengths := token_lengths(manifest, [self._probe.feeder.tokens, *self._roles]):
            return self._true_length(open_lengths)
        padding = self._requested_padding()
        if padding is None and self._options.pad != "none" and length > 1 and not steps:
            padding = self._harmless_padding() or self._refuse_padding()
        if padding or not steps:
            return LengthPolicy(length, padding, self._truncation(range(length + 1)))
        if not any(output.name in steps.axes for output in manifest.outputs):
            truncation = self._truncation(range(length, length + 1))
            return LengthPolicy(length if truncation else None, None, truncation)
        # Outputs with an entry for each token have room for one block only. Past a short text, a
        # step repeats the last entry, so only padding lets a mask mark where the text ends.
        if self._options.pad != "none" and any(role.mask_values for role in self._roles.values()):
            padding = self._harmless_padding()
        return LengthPolicy(length, padding, self._truncation(range(length + 1)))

    def _true_length(self, lengths: Sequence[RunTimeLength]) -> LengthPolicy:
        """The policy for inputs with open axes, all of which must count the tokens."""
        feeder, most = self._probe.feeder, self._length
        if self._options.pad not in (None, "none"):
            raise UsageError("a text runs at its true length here, so leave out --pad")
        for tensor in (feeder.tensors[name] for name in (feeder.tokens, *self._roles)):
            sizes = [tensor.shape[axis] for axis in tensor.lengths]
            if sizes != [most] and (sizes or most in tensor.shape):
                raise blocked(
                    f"input {tensor.name!r} of shape {format_shape(tensor.dims)}",
                    f"a text bundle's inputs have one open axis, for up to {most} tokens",
                    "Give each input's token axis the same range, and its other axes one size",
                )
        fewest = max(length.low for length in lengths)
        return LengthPolicy(most, None, self._truncation(range(most + 1)), fewest)

    def _truncation(self, limits: range) -> Side | None:
        """The side to truncate: from `--truncate`, or from a tokenizer whose limit is in `limits`.

        A tokenizer that keeps more tokens than the model takes is not a request to truncate.
        """
        rule = self._tokenizer.truncation
        if self._options.truncate or not rule or rule["max_length"] not in limits:
            return self._options.truncate
        return "left" if rule["direction"] == "left" else "right"

    def _requested_padding(self) -> Padding | None:
        """The padding that `--pad` or the tokenizer asks for, whatever it does to the result."""
        side, rule = self._options.pad, self._tokenizer.padding
        # Only padding to exactly the compiled length is a request. Padding to a batch's longest
        # text leaves a single text alone.
        fixed = rule and rule["length"] and aligned(rule["length"], rule["pad_to_multiple_of"] or 1)
        if side == "none" or (side is None and fixed != self._length):
            return None
        side = side or self._special.padding_side()
        tokens = self._named_pads(side)
        if not tokens and self._probe.feeder.one_hot:
            tokens = [NO_TOKEN]
        elif not tokens and self._probe.ignores_padding(self._roles, side):
            tokens = [0]
        if not tokens:
            raise UsageError(
                f"--pad {side} needs a token to pad with, and neither the model's configuration "
                "nor the tokenizer names one; pass --pad-token TOKEN"
            )
        padding = self._verify_padding(tokens[0], side) or Padding(token=tokens[0], side=side)
        return padding.model_copy(update={"requested": True})

    def _harmless_padding(self) -> Padding | None:
        """Searches for a token and a side that leave the text's result unchanged."""
        preferred = self._special.padding_side()
        sides: list[Side] = [preferred, "left" if preferred == "right" else "right"]
        for side in sides:
            with suppress(RunError):
                for token in dict.fromkeys(self._possible_pads(side)):
                    if padding := self._verify_padding(token, side):
                        return padding
        return None

    def _named_pads(self, side: Side) -> list[int]:
        """The configured padding token, if any. If several are named, they must give one result."""
        named, probe = self._special.pads(), self._probe
        if not named:
            return []
        first, *others = named
        for token in others:
            for sample in probe.samples:
                blocks = sample.padded_with(first, side), sample.padded_with(token, side)
                if probe.difference(self._roles, *blocks) > TIGHT_RTOL:
                    raise blocked(
                        "the padding token",
                        f"{named[first]} names {self._describe(first)} and {named[token]} names "
                        f"{self._describe(token)}, which give different results",
                        "Name the one that the model was trained with, with --pad-token TOKEN",
                    )
        return [first]

    def _possible_pads(self, side: Side) -> Iterator[int]:
        """Yields the ids to try. Without `--pad-token`, any id that proves harmless will do."""
        yield from self._named_pads(side)
        if self._options.pad_token is None:
            yield from self._compared_ids()
            yield NO_TOKEN if self._probe.feeder.one_hot else 0

    def _compared_ids(self) -> list[int]:
        compared = compared_ids(self._probe.network, self._probe.feeder.tokens)
        return [token for token in dict.fromkeys(compared) if 0 <= token < self._size]

    def _matches_random_padding(self, token: int, side: Side) -> bool:
        """Whether padding with `token` gives the same result as padding with ordinary tokens."""
        pairs = ((s.padded_with(token, side), s.padded(side)[0]) for s in self._probe.samples)
        return all(self._probe.difference(self._roles, *pair) <= TIGHT_RTOL for pair in pairs)

    def _verify_padding(self, token: int, side: Side) -> Padding | None:
        """Returns this padding with its proof if it leaves the result unchanged, or else None.

        The best proof is a comparison with the original at the text's true length. Failing that,
        the padding must be masked, or its embedding must have no effect.
        """
        probe, roles = self._probe, self._roles
        if not probe.reads_text(roles, side):
            return None  # Results that never change can't show whether padding changes them.
        is_masked = probe.ignores_padding(roles, side) and self._matches_random_padding(token, side)
        outputs: set[str] = set()
        is_compared = False
        # The tolerance shrinks for a model whose result hardly depends on the text, so that the
        # padding's effect can't pass as rounding.
        allowed = LOOSE_RTOL
        if not is_masked:
            text_effect = max(probe.text_effects(roles, side))
            allowed = min(allowed, max(TIGHT_RTOL, _MAX_PADDING_EFFECT * text_effect))
        for sample in probe.samples:
            block = sample.padded_with(token, side)
            padded, alone = probe.run(block, roles), self._run_at_true_length(sample)
            if alone is None:
                other = probe.run(sample.padded(side)[0], roles)
                changed = (k for k in padded if max_error({k: padded[k]}, other) > TIGHT_RTOL)
                outputs.update(k for k in changed if self._length in padded[k].shape)
                continue
            parts = {name: strip_padding(padded[name], block, alone[name]) for name in alone}
            if max_error(alone, parts) > allowed:
                return None
            outputs.update(name for name in alone if alone[name].shape != padded[name].shape)
            is_compared = not probe.original.outputs_labels
        if not is_compared and is_masked:
            # A model that treats another id specially, despite the mask, may expect that as
            # padding.
            if not all(self._matches_random_padding(other, side) for other in self._compared_ids()):
                return None
        elif not is_compared and not self._ignores_embedding(token, side):
            return None
        names = tuple(str(v.name) for v in probe.network.model.graph.outputs if v.name in outputs)
        proof: Literal["masked", "harmless"] = "masked" if is_masked else "harmless"
        return Padding(token=token, side=side, proof=proof, outputs=names)

    def _run_at_true_length(self, sample: Sample) -> Arrays | None:
        """The result for the unpadded text, or None if the original takes only one length."""
        probe = self._probe
        alone = probe.original.try_run(probe.feeder.inputs(TokenBlock.of(sample.ids), self._roles))
        usual = probe.run(sample.padded("right")[0], self._roles)
        # A bare `squeeze` drops the time axis of a single token.
        return alone if alone and all(alone[k].ndim == usual[k].ndim for k in alone) else None

    def _ignores_embedding(self, token: int, side: Side) -> bool:
        """Whether the result stays the same when `token` gets another token's embedding.

        This covers a model of one length that makes its own mask by comparing ids.
        """
        probe, network = self._probe, self._probe.network
        tokens = probe.feeder.tokens
        if not embedding_rows(network, tokens):
            return False
        samples = [sample for sample in probe.samples if token not in sample.ids]
        swaps = (token, probe.other_than(token))
        runs = [with_other_embedding(network, tokens, token, other) for other in swaps]
        for block in (sample.padded_with(token, side) for sample in samples):
            inputs = probe.feeder.inputs(block, self._roles)
            parts = ({k: strip_padding(x, block) for k, x in run(inputs).items()} for run in runs)
            if max_error(*parts) > TIGHT_RTOL:
                return False
        return bool(samples)

    def _refuse_padding(self) -> NoReturn:
        probe, length = self._probe, self._length
        effect = (
            "the padded places reach the model's result"
            if any(probe.reads_text(self._roles, side) for side in ("right", "left"))
            else "every text tried gives one result, so nothing shows that padding is harmless"
        )
        raise blocked(
            f"input {probe.feeder.tokens!r}",
            f"the bundle takes exactly {length} tokens, so a shorter text needs padding, and "
            + effect,
            f"If the model was trained on texts padded to {length} tokens, pass --pad right or "
            "--pad left, and --pad-token TOKEN if need be. --pad none refuses shorter texts. "
            "Otherwise give the model a mask",
        )

    def _describe(self, token: int) -> str:
        return f"{self._tokenizer.id_to_token(token)!r} (id {token})"

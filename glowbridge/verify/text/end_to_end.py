"""Checks a text bundle end to end, from a string to the model's outputs or to generated text.

It runs after the tensor-level checks have passed, so what it adds is the text loader: padding,
truncation, masks, positions and decoding.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from glowbridge import runtime
from glowbridge.bundle.folder import read_manifest
from glowbridge.bundle.generation import Chat
from glowbridge.bundle.text import Text
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError
from glowbridge.core.progress import Progress, silent
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime.runner import FaultError
from glowbridge.text.chat.template import can_run_templates
from glowbridge.text.feeder import TokenBlock, strip_padding
from glowbridge.text.graph_queries import quantizes_activations
from glowbridge.text.sample_texts import TextSampler, exact_length, length_range
from glowbridge.verify.budget import EmulatedBudget, calls_within_budget
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.report import Check, Verification
from glowbridge.verify.text.chat import check_chat
from glowbridge.verify.text.generation import check_generation
from glowbridge.verify.text.reference import TextReference
from glowbridge.verify.text.tasks import check_method, sample_pairs
from glowbridge.verify.text.tensor_calls import TensorCalls
from glowbridge.verify.text.tokenizer import with_tokenizer_checked

_FEWEST_CALLS, _MOST_CALLS = 12, 200
_FEWEST_NEW_TOKENS, _MOST_NEW_TOKENS = 2, 6
_SHORT = 11
_BYTE_ORDER_MARK = "\ufeff"
_CONVERSATIONS = 200  # Under an emulator, only the few usual ones are checked.
_CHAT_UNCHECKED = "chat is not verified, since the package transformers is not installed"
_UNRECORDED = (
    "an earlier release wrote this bundle, and didn't check how it feeds a text to the model, so "
    "its text functions are not verified; compile it again"
)


def with_text_checked(
    verification: Verification, path: Path, loaded: LoadedModel, progress: Progress = silent
) -> Verification:
    """Add the checks of the tokenizer and the text functions, if the bundle at `path` has them."""
    text = read_manifest(path).text
    verification = with_tokenizer_checked(verification, path)
    if text is None or verification.status != "passed":  # An unverified bundle can't run here.
        return verification
    if text.inputs is None:
        return verification.model_copy(update={"warnings": (*verification.warnings, _UNRECORDED)})
    progress("verifying texts")
    check = _TextChecker(runtime.load_if_runnable(path), loaded).check()
    update: dict[str, object] = {"checks": (*verification.checks, check)}
    if _chat_of(text) and not can_run_templates():
        update["warnings"] = (*verification.warnings, _CHAT_UNCHECKED)
    if check.failure:
        reason = f"{check.name}, against {check.reference}: {check.failure}"
        update |= {"status": "failed", "reason": reason}
    return verification.model_copy(update=update)


def _chat_of(text: Text) -> Chat | None:
    chat = text.generation.chat if text.generation else None
    return None if chat is None or chat.refusal else chat


class _TextChecker:
    """Compares the result for each sample text in two ways.

    First, the text function must give exactly what the bundle gives when its tensors are filled in
    NumPy with the ids from the `tokenizers` library. Second, the original model must give the same
    result for the text. A quantized bundle can't match the original, so there the original's result
    for the text is compared with its own result for the tensors that the bundle gets.
    """

    def __init__(self, bundle: runtime.Bundle, loaded: LoadedModel) -> None:
        self._bundle, self._calls = bundle, TensorCalls(bundle, loaded)
        self._text, self._library = self._calls.text, self._calls.library(bundle.manifest.name)
        self._reference = TextReference(self._calls, loaded)
        self._is_quantized = bool(loaded.options.quantize) or quantizes_activations(loaded.network)
        self._comparator = Comparator("texts", self._reference.reference, loaded.network)
        emulated = EmulatedBudget.of(bundle.manifest, loaded.network)
        self._budget = (
            emulated.calls(_FEWEST_CALLS, runs=2)
            if emulated
            else calls_within_budget(loaded.network, _FEWEST_CALLS, _MOST_CALLS, runs=2)
        )

    def check(self) -> Check:
        results, where = [], ""
        try:
            for text, ids in () if self._text.has_encoder else self._texts():
                where = f" (on the text {text!a:.200})"
                results.append((ids, self._check_text(text, ids)))
                if len(results) == 1 and results[0][1]:
                    check_method(self._calls, text, None)
            for text, pair, encoding in sample_pairs(self._calls) if self._text.pairs else ():
                where = f" (on the pair {text!a:.100}, {pair!a:.100})"
                self._check_pair(text, pair, self._calls.block_of(encoding))
            where = ""
            self._check_outputs_vary(results)
            if self._text.generates:
                is_cheap = self._budget >= _FEWEST_CALLS
                check_generation(self._calls, _MOST_NEW_TOKENS if is_cheap else _FEWEST_NEW_TOKENS)
                self._comparator.calls += 1
            if (chat := _chat_of(self._text)) and can_run_templates():
                check_chat(
                    self._calls, chat, _CONVERSATIONS if self._bundle._emulator is None else 0
                )
        except (Mismatch, InputError, FaultError, RunError) as error:
            return self._comparator.result(f"{error}{where}")
        return self._comparator.result()

    def _texts(self) -> Iterator[tuple[str, list[int]]]:
        """Yield texts and their ids, with the most revealing lengths first.

        Three have the same length, to show that the result depends on the tokens.
        """
        manifest, padding = self._bundle.manifest, self._text.padding
        full = self._calls.feeder.length
        sampler = TextSampler(self._library, [padding.token] if padding else [])
        half = exact_length(manifest) or max(full // 2, 2)
        # The lengths lie below, at and above the compiled one, and the later ones span several
        # calls.
        lengths = [half, full, half, full + 1, half, 1, max(full - 1, 3)]
        lengths += [2 * full + 3, full // 4 + 1, 3 * full // 4 + 4, 3 * full + 8, 40]
        if self._text.shortest is not None:  # Short texts show as much, and cost far less.
            short = min(max(self._text.shortest, _SHORT), full)
            lengths = [short, full + 1, short, 1, short, full, self._text.shortest - 1]
        if earlier := self._text.earlier_tokens:
            block = self._calls.feeder.tensors[earlier].shape[1] + 1
            lengths = [2, block + 1, 1, block, 2 * block + 3, 5]
        calls = 0
        for number, length in enumerate(lengths):
            text, ids = sampler.sample(length)
            ids = self._library.encode(self._text.prompt + text).ids if self._text.prompt else ids
            calls += 1 if self._text.length else len(self._calls.blocks(ids))
            if calls > self._budget and number > 1:
                return
            if ids and len(ids) <= (manifest.capacity or len(ids)):
                yield _BYTE_ORDER_MARK * (number == 1) + text, ids

    def _check_text(self, text: str, ids: list[int]) -> Arrays | None:
        """Check one text. Return its unpadded outputs, or None if the bundle rightly rejects it."""
        most, least = self._text.length or len(ids), length_range(self._bundle.manifest)[0]
        if len(ids) < least or (len(ids) > most and not self._text.truncation):
            try:
                self._bundle._run_text(text)
            except InputError:
                return None
            raise Mismatch(f"the bundle takes {len(ids)} tokens, which it should refuse")
        is_cut = len(ids) > most
        kept = self._calls.encode(text.removeprefix(_BYTE_ORDER_MARK)).ids if is_cut else ids
        actual, dropped = self._bundle._run_text(text)
        if dropped != len(ids) - len(kept):
            raise Mismatch(f"the bundle drops {dropped} tokens, and not {len(ids) - len(kept)}")
        last = self._calls.blocks(kept)[-1]
        for name, array in self._calls.run(kept, {}).items():
            if not np.array_equal(strip_padding(actual[name], last, array), array, equal_nan=True):
                raise Mismatch(
                    f"output {name!r} is not what the model's tensors give when they are filled "
                    "with the library's ids, as the manifest describes"
                )
        is_comparable = not self._is_quantized or self._text.padding
        if is_comparable and (expected := self._reference.expected(kept)):
            outputs = self._reference.run(last) if self._is_quantized else actual
            results = {k: x for k, x in outputs.items() if k in self._calls.results(kept)}
            self._comparator.add(*expected.aligned(results), expected.trials)
        else:
            self._comparator.calls += 1
        return {name: strip_padding(actual[name], last) for name in self._calls.results(kept)}

    def _check_pair(self, text: str, pair: str, block: TokenBlock) -> None:
        actual, _ = self._bundle._run_text(text, pair)
        self._bundle.reset()
        filled = self._bundle.step(self._calls.inputs(block))
        results = {name: actual[name] for name in self._calls.results(block.ids)}
        for name, array in results.items():
            if not np.array_equal(strip_padding(array, block, filled[name]), filled[name], True):
                raise Mismatch(f"output {name!r} is not what the library's ids and type ids give")
        # Short steps have fixed tensors, so the original may not take the block.
        if not self._is_quantized and not self._bundle.manifest.steps:
            expected = self._reference.expected_for_block(block)
            self._comparator.add(*expected.aligned(results), expected.trials)
        if len(block.text) < self._calls.feeder.length:  # Repeating a long run would add nothing.
            check_method(self._calls, text, pair)

    def _check_outputs_vary(self, results: Sequence[tuple[list[int], Arrays | None]]) -> None:
        """Fail if different texts give one result, as they do when a mask hides the whole text.

        The original gets the same mask, so comparing with it would not show this.
        """
        roles = self._calls.roles
        if not any(roles[name].mask_values for name in roles.keys() - set(self._text.stated)):
            return
        alike = [x for ids, x in results if x and len(ids) == len(results[0][0])]
        distinct = {tuple(ids) for ids, _ in results if len(ids) == len(results[0][0])}
        # A label may well be the same for a few texts, and so may a coarsely quantized score.
        if len(distinct) < 2 or not alike or self._is_quantized:
            return
        first = alike[0]
        has_floats = any(array.dtype.kind == "f" for array in first.values())
        if has_floats and all(np.array_equal(x[k], first[k]) for x in alike for k in first):
            raise Mismatch("different texts give one result, so a mask hides the text")

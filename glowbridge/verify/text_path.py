"""Checks a text bundle's whole path, from a string to the model's outputs or to a new string."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from glowbridge import runtime
from glowbridge.bundle.folder import checksum, folder_of, read_file, read_manifest
from glowbridge.bundle.manifest import Manifest
from glowbridge.bundle.text import encoder_file, tokenizer_file
from glowbridge.errors import InputError
from glowbridge.progress import Progress, silent
from glowbridge.runtime.runner import FaultError
from glowbridge.sessions import Refused
from glowbridge.text.feeding import text_part
from glowbridge.text.writing import TextWriter
from glowbridge.verify.budget import calls_within_budget
from glowbridge.verify.compare import Trials
from glowbridge.verify.emulated import EmulatedBudget
from glowbridge.verify.quantized import find_points
from glowbridge.verify.report import Check, Verification
from glowbridge.verify.subject import Arrays, Subject
from glowbridge.verify.tally import Mismatch, Tally
from glowbridge.verify.text_reference import Expected, TextCalls, TextReference
from glowbridge.verify.tokenizer import with_tokenizer_checked

_FEWEST_CALLS, _MOST_CALLS = 12, 200
_NEW_TOKENS = 6
_BYTE_ORDER_MARK = "\ufeff"
_UNRECORDED = (
    "an earlier release wrote this bundle, and didn't check its padding and masks against the "
    "model, so run_text is not verified; compile it again"
)


def with_text_checked(
    verification: Verification, path: Path, subject: Subject, progress: Progress = silent
) -> Verification:
    """The verification of the bundle at `path`, with that of its text functions if it has any."""
    manifest = read_manifest(path)
    verification = with_tokenizer_checked(verification, path)
    # Where no check ran, either the bundle or its reference can't run here.
    if manifest.text is None or verification.status == "failed" or not verification.checks:
        return verification
    if manifest.text.inputs is None:
        return verification.model_copy(update={"warnings": (*verification.warnings, _UNRECORDED)})
    progress("verifying texts")
    check = _TextChecker(path, manifest, subject).check()
    update: dict[str, object] = {"checks": (*verification.checks, check)}
    if check.failure:
        reason = f"{check.name}, against {check.reference}: {check.failure}"
        update |= {"status": "failed", "reason": reason}
    return verification.model_copy(update=update)


class _TextChecker:
    """Each text has two comparisons.

    The bundle's tensors, filled in NumPy with the library's ids, must give exactly what the text
    function gives. That holds for every bundle, since the other checks cover its arithmetic. And
    the original must give the same for the text, unless the bundle is quantized. Then the original
    is compared with itself, on the inputs that the bundle gets.
    """

    def __init__(self, path: Path, manifest: Manifest, subject: Subject) -> None:
        self._folder, self._manifest, self._bundle = folder_of(path), manifest, runtime.load(path)
        self._calls = TextCalls(manifest, subject)
        self._text, self._length = self._calls.text, self._calls.feeder.length
        self._reference = TextReference(self._calls, subject)
        self._is_quantized = bool(subject.options.quantize or find_points(subject.network))
        self._tally = Tally("texts", self._reference.reference, subject.network)
        self._library = self._tokenizer_of(manifest.name)
        emulated = EmulatedBudget.of(manifest, subject.network)
        self._calls_left = (
            emulated.calls(_FEWEST_CALLS, runs=2)
            if emulated
            else calls_within_budget(subject.network, _FEWEST_CALLS, _MOST_CALLS, runs=2)
        )
        self._current = ""

    def check(self) -> Check:
        try:
            if self._text.encoder:
                self._check_translation()
            else:
                self._check_texts()
        except (Mismatch, InputError, FaultError, Refused) as error:
            return self._tally.result(f"{error} (on the text {self._current!a:.200})")
        return self._tally.result()

    def _check_texts(self) -> None:
        padding, most = self._text.padding, self._text.length
        writer = TextWriter(self._library, [padding.token] if padding else [])
        is_exact = most is not None and not padding and not self._manifest.steps
        results = []
        for number, length in enumerate(self._lengths()):
            text, ids = writer.write(most if most and is_exact and length < most else length)
            self._current = text = _BYTE_ORDER_MARK * (number == 1) + text
            self._calls_left -= len(self._calls.slots(ids)) if most is None else 1
            if self._calls_left < 0 and number > 1:
                break
            if ids and len(ids) <= (self._manifest.capacity or len(ids)):
                results.append((ids, self._check_text(text, ids)))
        self._check_variety(results[:3])
        if self._text.generates:
            self._current, ids = writer.write(2)
            self._check_generation(ids, {})

    def _lengths(self) -> Iterator[int]:
        """The most telling ones first. Three texts have one length, to show that tokens matter."""
        length = self._length
        middle = max(length // 2, 2)
        yield from (middle, length, middle, length + 1, middle, 1, max(length - 1, 3))
        yield from (2 * length + 3, length // 4 + 1, 3 * length // 4 + 4, 3 * length + 8, 40)

    def _check_text(self, text: str, ids: list[int]) -> Arrays | None:
        most, side = self._text.length, self._text.truncation
        is_short = most and len(ids) < most and not (self._text.padding or self._manifest.steps)
        if is_short or (most and len(ids) > most and not side):
            try:
                self._bundle._run_text(text)
            except InputError:
                return None
            raise Mismatch(f"the bundle takes {len(ids)} tokens, which it should refuse")
        kept = self._truncated(text, most) if most and len(ids) > most else ids
        actual, dropped = self._bundle._run_text(text)
        if dropped != len(ids) - len(kept):
            raise Mismatch(f"the bundle drops {dropped} tokens, and not {len(ids) - len(kept)}")
        last = self._calls.slots(kept)[-1]
        for name, array in self._through_tensors(kept, {}).items():
            if not np.array_equal(text_part(actual[name], last, array), array, equal_nan=True):
                raise Mismatch(
                    f"output {name!r} is not what the model's tensors give when they are filled "
                    "with the library's ids, as the manifest describes"
                )
        is_comparable = not self._is_quantized or self._text.padding
        if is_comparable and (expected := self._reference.expected(kept)):
            full = self._reference.as_fed(kept) if self._is_quantized else actual
            names = expected.outputs.keys() & self._scored_outputs(kept)
            wanted = {name: array for name, array in expected.outputs.items() if name in names}
            self._tally.add(expected.part(full), wanted, partial(_trials, expected))
        else:
            self._tally.calls += 1
        return {name: text_part(array, last) for name, array in actual.items()}

    def _truncated(self, text: str, length: int) -> list[int]:
        self._library.enable_truncation(length, direction=self._text.truncation or "right")
        ids = list(self._library.encode(text.removeprefix(_BYTE_ORDER_MARK)).ids)
        self._library.no_truncation()
        return ids

    def _scored_outputs(self, ids: Sequence[int]) -> set[str]:
        """Without short steps, a generator's state runs past the end of the text."""
        names = {tensor.name for tensor in self._manifest.outputs}
        runs_past = len(self._calls.slots(ids)[-1].ids) < self._length and not self._manifest.steps
        return names & self._calls.axes.keys() if runs_past else names

    def _through_tensors(self, ids: Sequence[int], given: Arrays) -> Arrays:
        """The outputs of the last call. `given` is what an encoder supplies."""
        carried = {state.input for state in self._manifest.states}
        fill = self._calls.inputs if self._manifest.steps else self._calls.full_inputs
        self._bundle.reset()
        for slots in self._calls.slots(ids):
            outputs = self._bundle.step({**given, **fill(slots)})
            given = {name: array for name, array in given.items() if name not in carried}
        axes = {} if self._text.padding else self._calls.axes
        return {
            name: array.take(slots.text, axes[name]) if name in axes else array
            for name, array in outputs.items()
            if name in self._scored_outputs(ids)
        }

    def _check_variety(self, results: Sequence[tuple[list[int], Arrays | None]]) -> None:
        """A mask that hides the text would hide it from the original too."""
        has_mask = any(role.mask_values for role in self._calls.roles.values())
        (ids, first), *others = results
        others = [(i, x) for i, x in others if len(i) == len(ids) and i != ids]
        if not (has_mask and first and others) or all(x.dtype.kind != "f" for x in first.values()):
            return
        if all(x and np.array_equal(x[name], first[name]) for _, x in others for name in first):
            raise Mismatch("different texts give one result, so a mask hides the text")

    def _check_translation(self) -> None:
        assert self._text.first_token is not None
        with tempfile.TemporaryDirectory(prefix="glowbridge-") as scratch:
            encoder = runtime.load(self._unpacked_encoder(Path(scratch)))
        assert encoder.manifest.text is not None
        most = encoder.manifest.text.length
        is_exact = not encoder.manifest.text.padding and not encoder.manifest.steps
        writer = TextWriter(self._tokenizer_of(encoder.manifest.name))
        for length in (3, 6, 1)[: max(self._calls_left // _NEW_TOKENS, 1)]:
            self._current, ids = writer.write(
                most if most and (is_exact or most < length) else length
            )
            if most and (len(ids) > most or (is_exact and len(ids) < most)):
                continue
            tensors = encoder._tensors_after(self._current)
            given = {
                name: tensors[role.argument].reshape(self._calls.feeder.tensors[name].shape)
                for name, role in self._text.roles.items()
                if role.kind == "encoder"
            }
            self._check_generation([self._text.first_token], given)

    def _check_generation(self, prompt: list[int], given: Arrays) -> None:
        text, room = self._text, (self._manifest.capacity or 2**31) - len(prompt)
        count = min(_NEW_TOKENS if self._calls_left > 0 else 2, room)
        assert text.scores is not None
        ids = list(prompt)
        for _ in range(count):
            scores = self._through_tensors(ids, given)[text.scores]
            last = scores.reshape(len(self._calls.slots(ids)[-1].ids), -1)[-1]
            token = int(last[: text.vocabulary].argmax())
            if token in (text.stop_token, *text.other_stop_tokens):
                break
            ids.append(token)
        actual = self._bundle.generate(self._current, max(count, 0))
        wanted = self._library.decode(ids).removeprefix(self._library.decode(prompt))
        # At the start of a text, the library leaves out a joining space, and keeps a piece's "##".
        if actual.lstrip(" #") != wanted.lstrip(" #"):
            raise Mismatch(f"it generates {actual!a:.100}, and its scores give {wanted!a:.100}")
        self._tally.calls += 1

    def _unpacked_encoder(self, folder: Path) -> Path:
        """The encoder as a bundle of its own again. The headers are the translator's."""
        encoder = Manifest.model_validate_json(self._read(encoder_file(self._manifest.name)))
        checksums = {}
        for name in encoder.checksums.keys() & self._manifest.checksums.keys():
            contents = self._read(name)
            (folder / name).write_bytes(contents)
            checksums[name] = checksum(contents)
        path = folder / f"{encoder.name}.json"
        path.write_bytes(encoder.model_copy(update={"checksums": checksums}).file_contents())
        return path

    def _tokenizer_of(self, name: str) -> Tokenizer:
        return Tokenizer.from_buffer(self._read(tokenizer_file(name)))

    def _read(self, name: str) -> bytes:
        return read_file(self._folder, self._manifest, name)


def _trials(expected: Expected) -> Trials:
    trials = expected.trials()
    if trials is None:
        return None
    return [(expected.part(one), expected.part(other)) for one, other in trials]

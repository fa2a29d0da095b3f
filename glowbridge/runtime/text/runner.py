"""Implements a `Bundle`'s text methods, natively or under an emulator as the target requires."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.bundle.text import TextStatus
from glowbridge.core import _native
from glowbridge.core.arrays import Array
from glowbridge.core.errors import BundleError
from glowbridge.runtime.regions import Bytes
from glowbridge.runtime.text.emulated import EmulatedLoader
from glowbridge.runtime.text.ffi import as_utf8, check
from glowbridge.runtime.text.generator import Generator, Write
from glowbridge.runtime.text.host import HostLoader
from glowbridge.runtime.text.reading import TAG_SIZE, Function, Reading, ReadingResult
from glowbridge.runtime.text.sources import Sources
from glowbridge.runtime.text.tokenizer import Token, Tokenizer, character_indices
from glowbridge.targets import Target, runs_here

_FOLDERS = {
    "embed": "the folder of a sentence-transformers model",
    "classify": "the folder of a sequence classifier",
    "tag": "the folder of a token classifier",
    "transcribe": "the folder of a speech recognizer",
}


class TextRunner:
    """Shares the bundle's weights but has its own state. Each part is compiled on first use."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        weights: Bytes,
        target: Target,
        pool: "_native.ThreadPool | None" = None,
    ) -> None:
        assert manifest.text is not None
        self._manifest, self._text = manifest, manifest.text
        self._weights, self._target, self._pool = weights, target, pool
        self._sources = Sources.read(folder, manifest)

    def encode(self, text: str | bytes, pair: str | bytes | None = None) -> list[int]:
        return self._tokenizer.encode(text, pair)

    def tokenize(self, text: str | bytes, pair: str | bytes | None = None) -> list[Token]:
        return self._tokenizer.tokenize(text, pair)

    def run(
        self, text: str | bytes, pair: str | bytes | None, tensors: Iterable[Tensor]
    ) -> tuple[dict[str, Array], int]:
        """Run a text or a pair.

        Return the contents of `tensors` afterwards, and the number of dropped tokens.
        """
        if self._text.has_encoder:
            kind = "speech recognizer" if self._text.transcribes else "translator"
            raise BundleError(f"{self._manifest.name} is a {kind}; call {self._text.main_method}")
        result = self._read("run_text" if pair is None else "run_pair", text, pair)
        mutable = result.mutable
        lengths = {n.name: int(mutable.length_at(n.offset)) for n in self._manifest.lengths}
        views = {t.name: mutable.view(t)[tuple(map(slice, t.shape_at(lengths)))] for t in tensors}
        return {name: np.array(view) for name, view in views.items()}, result.dropped

    def floats(
        self, method: Literal["embed", "classify"], text: str | bytes, pair: str | bytes | None
    ) -> tuple[Array, int]:
        """Return the embedding or the logits, and the number of dropped tokens."""
        result = self._read(method, text, pair, self._output_of(method).nbytes)
        return np.frombuffer(result.output, np.float32).copy(), result.dropped

    def tag(self, text: str | bytes) -> tuple[list[tuple[str, int, int]], int]:
        """Return each token's label and place, and the number of dropped tokens."""
        result = self._read("tag", text, None, self._output_of("tag").shape[1] * TAG_SIZE)
        rows = np.frombuffer(result.output, np.uint32).reshape(-1, 3)[: result.count].tolist()
        labels, index = self._manifest.labels, character_indices(text)
        return [(labels[i], index[start], index[end]) for i, start, end in rows], result.dropped

    def transcribe(self, samples: ArrayLike, write: Write, options: Mapping[str, Any]) -> None:
        if not self._text.transcribes:
            raise self._lacks("transcribe")
        self.generator.transcribe(samples, write, options)

    def _lacks(self, method: str) -> BundleError:
        return BundleError(
            f"{self._manifest.name} has no {method}, which needs {_FOLDERS[method]}; "
            f"call {self._text.main_method}"
        )

    def _output_of(self, method: str) -> Tensor:
        """The output that a task's method reads. Raises if the bundle has another task."""
        task = self._text.task
        if task is None or task.method != method:
            raise self._lacks(method)
        return next(tensor for tensor in self._manifest.outputs if tensor.name == task.output)

    def _read(
        self, function: Function, text: str | bytes, pair: str | bytes | None, output_size: int = 0
    ) -> ReadingResult:
        if pair is not None and not self._text.pairs:
            check(TextStatus.NO_PAIRS)  # A bundle of an earlier release has no function to ask.
        second = None if pair is None else as_utf8(pair)
        result = self._loader.read(Reading(function, as_utf8(text), second, output_size))
        self._check(result.status, text, pair)
        return result

    @cached_property
    def generator(self) -> Generator:
        if task := self._text.task:
            raise BundleError(f"{self._manifest.name} generates no text; call {task.method}")
        if not self._text.generates:
            raise BundleError(
                f"{self._manifest.name} can't generate: that needs state that carries from token "
                f"to token, and an output with a score for each of the {self._text.vocabulary} "
                "tokens. An encoder takes its text through run_text. For a language model, leave "
                "out --no-state, or pair its state with --state IN=OUT"
            )
        return Generator(self._manifest, self._loader, self._check)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """The tokenizer for the caller's text, which in a translator is the encoder's."""
        return Tokenizer(self._sources, self._text.encoder or self._manifest.name)

    @cached_property
    def _loader(self) -> HostLoader | EmulatedLoader:
        if runs_here(self._target):
            return HostLoader(self._sources, self._manifest, self._weights, self._pool)
        return EmulatedLoader(self._sources, self._manifest, self._weights, self._target)

    def _check(self, status: int, text: str | bytes, pair: str | bytes | None = None) -> None:
        if status == TextStatus.UNKNOWN_TEXT:
            self.encode(text, pair)  # This raises an error that names the unknown word.
        check(status)

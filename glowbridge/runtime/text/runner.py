"""Implements a `Bundle`'s text methods, natively or under an emulator as the target requires."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.bundle.text import TextStatus
from glowbridge.core.arrays import Array
from glowbridge.core.errors import BundleError
from glowbridge.runtime.regions import Bytes
from glowbridge.runtime.text.emulated import EmulatedLoader
from glowbridge.runtime.text.ffi import as_utf8, check
from glowbridge.runtime.text.generator import Generator
from glowbridge.runtime.text.host import HostLoader
from glowbridge.runtime.text.sources import Sources
from glowbridge.runtime.text.tokenizer import Token, Tokenizer
from glowbridge.targets import Target, runs_here


class TextRunner:
    """Shares the bundle's weights but has its own state. Each part is compiled on first use."""

    def __init__(self, folder: Path, manifest: Manifest, weights: Bytes, target: Target) -> None:
        assert manifest.text is not None
        self._manifest, self._text = manifest, manifest.text
        self._weights, self._target = weights, target
        self._sources = Sources.read(folder, manifest)

    def encode(self, text: str | bytes, pair: str | bytes | None = None) -> list[int]:
        return self._tokenizer.encode(text, pair)

    def tokenize(self, text: str | bytes, pair: str | bytes | None = None) -> list[Token]:
        return self._tokenizer.tokenize(text, pair)

    def run(self, text: str | bytes, tensors: Iterable[Tensor]) -> tuple[dict[str, Array], int]:
        """Run a text.

        Return the contents of `tensors` afterwards, and the number of dropped tokens.
        """
        if self._text.encoder is not None:
            raise BundleError(f"{self._manifest.name} is a translator; call generate")
        status, dropped, mutable = self._loader.run_text(as_utf8(text))
        self._check(status, text)
        return {t.name: mutable.view(t).copy() for t in tensors}, dropped

    @cached_property
    def generator(self) -> Generator:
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
            return HostLoader(self._sources, self._manifest, self._weights)
        return EmulatedLoader(self._sources, self._manifest, self._weights, self._target)

    def _check(self, status: int, text: str | bytes) -> None:
        if status == TextStatus.UNKNOWN_TEXT:
            self.encode(text)  # This raises an error that names the unknown word.
        check(status)

"""Implements the methods of a `Bundle` that generates: checks the arguments, and raises errors."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from glowbridge.bundle.generation import Chat, Generation
from glowbridge.bundle.manifest import Manifest
from glowbridge.core.errors import BundleError, InputError, UsageError
from glowbridge.runtime.text.audio import as_samples
from glowbridge.runtime.text.decoding import parse_decoding, token_array
from glowbridge.runtime.text.emulated import EmulatedLoader
from glowbridge.runtime.text.emulated_generator import EmulatedGenerator
from glowbridge.runtime.text.ffi import as_utf8, check
from glowbridge.runtime.text.host import HostLoader
from glowbridge.runtime.text.host_generator import HostGenerator
from glowbridge.runtime.text.messages import check_chat, parse_messages

Write = Callable[[str], None]


class NextToken(NamedTuple):
    id: int
    text: str  # What the token adds to the prompt, with any space before it.
    probability: float


class Generator:
    """`check_text(status, text)` raises the error for a status that a text has caused."""

    def __init__(
        self,
        manifest: Manifest,
        loader: HostLoader | EmulatedLoader,
        check_text: Callable[[int, str | bytes], None],
    ) -> None:
        assert manifest.text is not None
        self._manifest, self._text, self._check_text = manifest, manifest.text, check_text
        self._generation = manifest.text.generation or Generation()
        self._calls = (
            HostGenerator(loader, manifest)
            if isinstance(loader, HostLoader)
            else EmulatedGenerator(loader, manifest)
        )

    def generate(self, prompt: str | bytes, write: Write, options: Mapping[str, Any]) -> None:
        self._check_takes_text()
        decoding = parse_decoding(self._text, self._generation.settings, options)
        self._check_text(self._calls.generate(as_utf8(prompt), decoding, write), prompt)

    def transcribe(self, samples: ArrayLike, write: Write, options: Mapping[str, Any]) -> None:
        source = self._text.source
        assert source is not None and source.sampling_rate is not None
        most = next(t.shape[1] for t in self._manifest.inputs if t.name == source.name)
        audio = as_samples(samples, most, source.sampling_rate)
        decoding = parse_decoding(self._text, self._generation.settings, options)
        check(self._calls.generate(audio, decoding, write))

    def chat(
        self, given: Iterable[Mapping[str, str]], write: Write, options: Mapping[str, Any]
    ) -> None:
        chat, messages = self._chat(), parse_messages(given)
        length = {"max_tokens": self._generation.max_reply_tokens}
        decoding = parse_decoding(
            self._text, self._generation.settings.model_copy(update=length), options
        )
        check_chat(self._calls.chat(messages, decoding, write), chat, messages)

    def encode_chat(self, given: Iterable[Mapping[str, str]]) -> list[int]:
        chat, messages = self._chat(), parse_messages(given)
        status, ids = self._calls.encode_chat(messages)
        check_chat(status, chat, messages)
        return ids

    def next_tokens(
        self, prompt: str | bytes, count: int, banned: Iterable[int] | None
    ) -> list[NextToken]:
        self._check_has("next_tokens")
        self._check_takes_text()
        if not isinstance(count, numbers.Integral) or count < 1:
            raise UsageError(f"--next takes a whole number from 1 up, not {count!r:.60}")
        options = {"banned_tokens": banned, "beams": 1, "max_tokens": 1}
        decoding = parse_decoding(self._text, self._generation.settings, options)
        count = min(count, self._text.vocabulary)
        status, best = self._calls.next_tokens(as_utf8(prompt), decoding, count)
        self._check_text(status, prompt)
        return [
            NextToken(each.token, self.decode([each.token], continues=True), each.probability)
            for each in best
        ]

    def decode(self, ids: Iterable[int], *, continues: bool = False) -> str:
        self._check_has("decode")
        characters: list[str] = []
        array = token_array(ids, self._text.vocabulary, "decode", InputError)
        check(self._calls.decode(array, characters.append, continues=continues))
        return "".join(characters)

    def _chat(self) -> Chat:
        self._check_has("chat")
        chat = self._generation.chat
        if chat is None or chat.refusal:
            why = chat.refusal if chat else "its model has no chat template"
            raise BundleError(
                f"the bundle can't chat: {why}. Call generate, or compile with --chat-template FILE"
            )
        return chat

    def _check_takes_text(self) -> None:
        if self._text.transcribes:
            raise BundleError(f"{self._manifest.name} takes audio, and no text; call transcribe")

    def _check_has(self, function: str) -> None:
        if self._text.generation is None:
            raise BundleError(
                f"an earlier release wrote this bundle, which has no {function}; compile it again"
            )

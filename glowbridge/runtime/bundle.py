"""`Bundle`, the object that `glowbridge.compile` and `glowbridge.load` return.

It validates the caller's inputs, serializes calls with a lock, and leaves execution to a `Runner`.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, Unpack

from numpy.typing import ArrayLike

from glowbridge.bundle.manifest import Manifest
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import BundleError, InputError
from glowbridge.runtime.conversion import dequantized
from glowbridge.runtime.emulators import EmulatedRunner
from glowbridge.runtime.inputs import checked_inputs, describe_bad_index
from glowbridge.runtime.lengths import describe_bad_length
from glowbridge.runtime.regions import RegionRunner
from glowbridge.runtime.runner import (
    BadLengthError,
    CapacityError,
    ComputedLengthError,
    IndexOutOfRangeError,
    Runner,
)
from glowbridge.runtime.streams import ONLY_STEPS
from glowbridge.runtime.text import DecodingOptions, NextToken, TextRunner, Token

_Result = TypeVar("_Result")


def _warning_if_cut(result: _Result, dropped: int) -> _Result:
    if dropped:
        message = f"the text was truncated: {dropped} of its tokens don't fit the model"
        warnings.warn(message, stacklevel=3)
    return result


class Bundle:
    """A compiled model with its own state, which starts reset.

    Give inputs by keyword, or as one mapping where their names are not identifiers. State inputs
    are optional. A call that fails leaves the state as it was. Outputs are new arrays.

    Along an open axis an input may have any length within its bounds, and each output has the shape
    that follows from those lengths.

    With `convert=True`, quantized inputs take real values, and quantized outputs give float32.
    """

    def __init__(
        self, path: Path, manifest: Manifest, runner: Runner, text: TextRunner | None = None
    ) -> None:
        self.path = path  # The bundle's folder.
        self.manifest = manifest
        self._runner = runner
        self._text = text
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Bundle {self.manifest.name!r} for {self.manifest.target} in {self.path}>"

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a classifier's classes, in the order of its logits."""
        return self.manifest.labels

    def run(
        self,
        mapping: Mapping[str, ArrayLike] | None = None,
        /,
        *,
        convert: ArrayLike | None = None,
        **arrays: ArrayLike,
    ) -> dict[str, Array]:
        """Compute the outputs. State that is given applies to this call only."""
        if self.manifest.stream:
            raise BundleError(ONLY_STEPS)
        return self._checked_call(mapping, arrays, convert, carry=False)

    def step(
        self,
        mapping: Mapping[str, ArrayLike] | None = None,
        /,
        *,
        convert: ArrayLike | None = None,
        **arrays: ArrayLike,
    ) -> dict[str, Array]:
        """Compute the outputs and carry the state. State that is given replaces the carried one.

        Where the manifest has `steps` or `stream`, shorter inputs give shorter outputs.
        """
        return self._checked_call(mapping, arrays, convert, carry=True)

    def flush(self, *, convert: bool = False) -> dict[str, Array]:
        """End a stream's signal, and return the rest of each output. Call `reset` for the next."""
        if not self.manifest.stream:
            raise BundleError(f"{self.manifest.name} is no stream; compile it with --stream")
        with self._running({}):
            outputs = self._runner.flush()
        return dequantized(self.manifest, outputs) if convert else outputs

    def reset(self) -> None:
        """Give the state its initial value, and start a stream's next signal."""
        with self._lock:
            self._runner.reset()

    def encode(self, text: str | bytes, pair: str | bytes | None = None) -> list[int]:
        """The ids of a text or a pair, special tokens included, neither padded nor truncated."""
        with self._text_runner() as runner:
            return runner.encode(text, pair)

    def tokenize(self, text: str | bytes, pair: str | bytes | None = None) -> list[Token]:
        """The tokens of `encode`, with their type ids and their offsets in the text."""
        with self._text_runner() as runner:
            return runner.tokenize(text, pair)

    def run_text(self, text: str | bytes, pair: str | bytes | None = None) -> dict[str, Array]:
        """The outputs for a text or a pair, from the initial state. Truncating gives a warning."""
        return _warning_if_cut(*self._run_text(text, pair))

    def embed(self, text: str | bytes) -> Array:
        """The text's embedding, pooled and normalized as the model's folder says."""
        with self._text_runner() as runner:
            return _warning_if_cut(*runner.floats("embed", text, None))

    def classify(self, text: str | bytes, pair: str | bytes | None = None) -> dict[str, float]:
        """Each label's logit, for a text or a pair such as a query and a passage."""
        with self._text_runner() as runner:
            logits = _warning_if_cut(*runner.floats("classify", text, pair))
        return dict(zip(self.labels, logits.tolist(), strict=True))

    def tag(self, text: str | bytes) -> list[tuple[str, int, int]]:
        """`(label, start, end)` for each token but the special ones. It is `text[start:end]`."""
        with self._text_runner() as runner:
            return _warning_if_cut(*runner.tag(text))

    def generate(
        self, prompt: str | bytes, max_tokens: int | None = None, **options: Unpack[DecodingOptions]
    ) -> str:
        """The new text, from the initial state. The keywords are `glowbridge generate`'s flags."""
        characters: list[str] = []
        self._generate(prompt, characters.append, max_tokens=max_tokens, **options)
        return "".join(characters)

    def chat(
        self,
        messages: Iterable[Mapping[str, str]],
        max_tokens: int | None = None,
        **options: Unpack[DecodingOptions],
    ) -> str:
        """The assistant's reply. Each message is a dict with a `role` and a `content`.

        Pass the whole conversation each time. What the last call has read of it isn't read again.
        """
        characters: list[str] = []
        self._chat(messages, characters.append, max_tokens=max_tokens, **options)
        return "".join(characters)

    def encode_chat(self, messages: Iterable[Mapping[str, str]]) -> list[int]:
        """The token ids that `chat` gives the model for these messages."""
        with self._text_runner() as runner:
            return runner.generator.encode_chat(messages)

    def transcribe(
        self, samples: ArrayLike, max_tokens: int | None = None, **options: Unpack[DecodingOptions]
    ) -> str:
        """The text of one channel of audio, as floats from -1 to 1 at the model's sampling rate."""
        characters: list[str] = []
        with self._text_runner() as runner:
            runner.transcribe(samples, characters.append, {"max_tokens": max_tokens, **options})
        return "".join(characters)

    def next_tokens(
        self, prompt: str | bytes, count: int = 5, *, banned_tokens: Iterable[int] | None = None
    ) -> list[NextToken]:
        """The likeliest tokens to come next, each with its `id`, `text` and `probability`."""
        with self._text_runner() as runner:
            return runner.generator.next_tokens(prompt, count, banned_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the token ids that a bundle generates, without the special tokens."""
        with self._text_runner() as runner:
            return runner.generator.decode(ids)

    def _run_text(
        self, text: str | bytes, pair: str | bytes | None = None
    ) -> tuple[dict[str, Array], int]:
        """Return the outputs, and the number of tokens that truncation dropped."""
        with self._text_runner() as runner:
            return runner.run(text, pair, self.manifest.outputs)

    def _tensors_after(self, text: str) -> dict[str, Array]:
        """Run a text and return the inputs as well as the outputs: a decoder may need either."""
        with self._text_runner() as runner:
            return runner.run(text, None, (*self.manifest.inputs, *self.manifest.outputs))[0]

    def _generate(self, prompt: str | bytes, write: Callable[[str], None], **flags: object) -> None:
        with self._text_runner() as runner:
            runner.generator.generate(prompt, write, flags)

    def _chat(
        self, messages: Iterable[Mapping[str, str]], write: Callable[[str], None], **flags: object
    ) -> None:
        with self._text_runner() as runner:
            runner.generator.chat(messages, write, flags)

    @contextmanager
    def _text_runner(self) -> Iterator[TextRunner]:
        if self._text is None:
            raise BundleError(
                f"this machine can't run the bundle, which is for {self.manifest.target}"
                if self.manifest.text
                else f"{self.manifest.name} has no tokenizer; compile it with --tokenizer FILE"
            )
        with self._lock:
            yield self._text

    @property
    def _emulator(self) -> EmulatedRunner | None:
        return self._runner if isinstance(self._runner, EmulatedRunner) else None

    def _fill_unused(self, byte: int) -> None:
        """Fill what lies beyond the next call's lengths, unless a pybind11 module hides it."""
        if self.manifest.lengths and isinstance(self._runner, RegionRunner):
            self._runner.fill_unused(byte)

    def _count_instructions(self, arrays: Mapping[str, ArrayLike]) -> int:
        """The number of instructions that one emulated `run` executes."""
        inputs = checked_inputs(self.manifest, arrays, {})
        with self._running(inputs):
            count = self._emulator.count_instructions(inputs) if self._emulator else None
        if count is None:
            raise BundleError(
                "only unicorn and qemu-system-arm count instructions, and neither runs "
                f"{self.manifest.target} here; see `glowbridge targets`"
            )
        return count

    def _time_calls(self, count: int) -> float:
        """The seconds that `count` calls of the entry point take on the inputs last given."""
        with self._running({}):
            return self._runner.time_calls(count)

    def _checked_call(
        self,
        mapping: Mapping[str, ArrayLike] | None,
        arrays: Mapping[str, ArrayLike],
        convert: ArrayLike | None,
        *,
        carry: bool,
    ) -> dict[str, Array]:
        if convert is not None and not isinstance(convert, bool):  # An input may have this name.
            arrays = {**arrays, "convert": convert}
        steps, converts = self.manifest.steps if carry else None, convert is True
        inputs = checked_inputs(self.manifest, mapping, arrays, steps, convert=converts)
        outputs = self._call(inputs, carry=carry)
        return dequantized(self.manifest, outputs) if converts else outputs

    def _call(self, inputs: Arrays, *, carry: bool) -> dict[str, Array]:
        with self._running(inputs):
            return self._runner.call(inputs, carry=carry)

    @contextmanager
    def _running(self, inputs: Arrays) -> Iterator[None]:
        """Hold the lock, and turn the entry point's error codes into messages for the user."""
        with self._lock:
            try:
                yield
            except IndexOutOfRangeError:
                raise InputError(describe_bad_index(self.manifest.index_checks, inputs)) from None
            except BadLengthError:
                raise ComputedLengthError(describe_bad_length(self.manifest)) from None
            except CapacityError:
                raise InputError(
                    f"the cache is full: it holds {self.manifest.capacity} steps. "
                    "Call reset, or compile with a larger --capacity"
                ) from None

"""The manifest's record of a bundle with a tokenizer, and the text functions' status codes.

`text/` writes these and `runtime/` reads them. The C header `interface.h` has the same codes.
"""

from enum import IntEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from glowbridge.bundle.generation import Generation
from glowbridge.options.text import EncoderInput, Role, Side, TextTask

NO_TOKEN = -1  # As the padding token of a one-hot input, it gives rows of zeros.


class TextStatus(IntEnum):
    """The status codes that text functions return, in addition to the entry point's."""

    INVALID_UTF8 = 16
    UNKNOWN_TEXT = 17
    EMPTY_TEXT = 18
    RUN_TOO_LONG = 19
    OUTPUT_TOO_SMALL = 20
    WORKSPACE_TOO_SMALL = 21
    INVALID_DECODING = 22
    TEXT_TOO_LONG = 23
    TEXT_TOO_SHORT = 24
    NO_PAIRS = 31
    UNKNOWN_TOKEN = 32
    BAD_ROLES = 33
    BAD_CONTENT = 34
    AUDIO_TOO_LONG = 36
    BAD_SAMPLES = 37


class Padding(BaseModel, frozen=True):
    """How a short text is filled up to the compiled length."""

    token: int
    side: Side
    requested: bool = False  # The user or the tokenizer asked for it, even if it changes results.
    # Why padding leaves the result unchanged. With "masked", no token in a padded position affects
    # the result. With "harmless", this particular token doesn't.
    proof: Literal["masked", "harmless"] | None = None
    outputs: tuple[str, ...] = ()  # With a proof, the outputs that have padded positions too.


_RoleText = Annotated[str, AfterValidator(lambda text: str(Role.parse(text)))]


class Text(BaseModel, frozen=True):
    """The manifest's record of how a bundle with a tokenizer takes and gives text."""

    vocabulary: NonNegativeInt  # The number of token ids.
    tokens: str  # The name of the input that takes the ids.
    length: int | None  # The most tokens in a text, or None if a text is fed in steps.
    generates: bool
    stop_token: int | None = None
    # The name of the encoder that an encoder-decoder bundle includes.
    encoder: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    # The roles of the other inputs. It is None in a bundle of release 0.1.0, as are the keys below.
    inputs: dict[str, _RoleText] | None = None
    stated: tuple[str, ...] = ()  # The inputs whose roles the user gave with `--text-input`.
    one_hot: bool = False
    padding: Padding | None = None
    truncation: Side | None = None  # The side at which a long text is cut. None makes it an error.
    # Where the number of tokens is a run-time length, the fewest that the model takes.
    shortest: int | None = None
    pairs: bool = False  # Whether the model can read a pair of texts.
    task: TextTask | None = None
    scores: str | None = None  # The output from which generation picks the next token.
    other_stop_tokens: tuple[int, ...] = ()
    first_token: int | None = None  # The token that an encoder-decoder's decoder starts from.
    source: EncoderInput | None = None  # It is set if the encoder is part of the same network.
    # It is None unless the bundle generates, and in a bundle that has no function but `generate`.
    generation: Generation | None = None
    earlier_tokens: str | None = None  # The input for the ids of a block, all but its last.

    @property
    def has_encoder(self) -> bool:
        """Whether what the caller gives goes to an encoder, and the text comes from a decoder."""
        return self.encoder is not None or self.source is not None

    @property
    def transcribes(self) -> bool:
        return self.source is not None and self.source.sampling_rate is not None

    @property
    def main_method(self) -> str:
        """The method that does the model's job, for messages."""
        if self.generates:
            return "transcribe" if self.transcribes else "generate"
        return self.task.method if self.task else "run_text"

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return () if self.stop_token is None else (self.stop_token, *self.other_stop_tokens)

    @property
    def prompt(self) -> str:
        """What goes before each text that the model reads."""
        return self.task.prompt if self.task else ""

    @property
    def roles(self) -> dict[str, Role]:
        return {name: Role.parse(role) for name, role in (self.inputs or {}).items()}

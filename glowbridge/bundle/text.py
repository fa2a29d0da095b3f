"""What the writer and the readers of a text bundle share. interface.h gives C the same."""

from enum import IntEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from glowbridge.options.text import Role, Side

DEFAULT_DECODING = {
    "max_tokens": 64,
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "seed": 0,
    "beams": 1,
    "length_penalty": 1,
}
NO_TOKEN = -1  # pads a one-hot input with rows of zeros


class TextStatus(IntEnum):
    """What a text function returns, beside the entry point's codes."""

    INVALID_UTF8 = 16
    UNKNOWN_TEXT = 17
    EMPTY_TEXT = 18
    RUN_TOO_LONG = 19
    OUTPUT_TOO_SMALL = 20
    WORKSPACE_TOO_SMALL = 21
    INVALID_DECODING = 22
    TEXT_TOO_LONG = 23
    TEXT_TOO_SHORT = 24


class Padding(BaseModel, frozen=True):
    """How a short text is filled up to the compiled length."""

    token: int
    side: Side
    requested: bool = False  # by the user or the tokenizer, whatever it does to the result
    # "masked": no token in a padded place affects the result. "harmless": this token doesn't.
    proof: Literal["masked", "harmless"] | None = None
    outputs: tuple[str, ...] = ()  # with a proof, those that have entries for the padded places


_RoleText = Annotated[str, AfterValidator(lambda text: str(Role.parse(text)))]


class Text(BaseModel, frozen=True):
    """The manifest's record of how a bundle with a tokenizer takes and gives text."""

    vocabulary: NonNegativeInt  # how many ids there are
    tokens: str  # the input that takes them
    length: int | None  # the most tokens in a text; None when it goes through in steps
    generates: bool
    stop_token: int | None = None
    # The bundle that a translator has taken in.
    encoder: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    # The roles of the other inputs. It is None in a bundle of release 0.1.0, as are the keys below.
    inputs: dict[str, _RoleText] | None = None
    stated: tuple[str, ...] = ()  # the inputs whose roles the user gave
    one_hot: bool = False
    padding: Padding | None = None
    truncation: Side | None = None  # where a long text is cut; None makes it an error
    scores: str | None = None  # the output that a generator chooses from
    other_stop_tokens: tuple[int, ...] = ()
    first_token: int | None = None  # that a translator's decoder reads

    @property
    def roles(self) -> dict[str, Role]:
        return {name: Role.parse(role) for name, role in (self.inputs or {}).items()}

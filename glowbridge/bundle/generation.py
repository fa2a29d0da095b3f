"""The manifest's record of how a bundle generates: its settings, rules and chat template."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt

AS_CONFIGURED = 2**32 - 1  # As `max_tokens` or `min_tokens`, it defers to the rules' length.
OLD_DEFAULT_LENGTH = 20  # Earlier versions of transformers wrote this `max_length` everywhere.
# The C constants GLOWBRIDGE_EARLY_STOPPING_* are indices into this.
EARLY_STOPPING = ("never", False, True)
CHAT_ROLES = ("system", "user", "assistant")  # So are GLOWBRIDGE_SYSTEM and the other two.
LONGEST_CONVERSATION = 8192  # In tokens, for a model that has no cache to set the limit.


class Settings(BaseModel, frozen=True):
    """The numbers in the C struct `glowbridge_decoding`, which `interface.h` explains."""

    max_tokens: int = 64
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int = 0
    beams: int = 1
    length_penalty: float = 1
    # Bundles of earlier releases have none of the fields below, and behave as these values do.
    min_tokens: int = 0
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    min_p: float = 0
    early_stopping: Literal["never"] | bool = "never"
    refill_beams: bool = False

    def for_c(self) -> dict[str, float]:
        """The fields, with each word and truth value as the number that C has for it."""
        stopping = EARLY_STOPPING.index(self.early_stopping)
        return dict(self) | {"early_stopping": stopping, "refill_beams": int(self.refill_beams)}


# The least and the most that each numeric setting may be. Whole numbers have `int` limits.
RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, AS_CONFIGURED),
    "temperature": (0.0, 1e30),
    "top_k": (0, AS_CONFIGURED),
    "top_p": (1e-30, 1.0),
    "seed": (0, AS_CONFIGURED),
    "beams": (1, 1024),
    "length_penalty": (-4.0, 4.0),
    "min_tokens": (0, AS_CONFIGURED - 1),
    "repetition_penalty": (1e-30, 1e30),
    "no_repeat_ngram_size": (0, AS_CONFIGURED),
    "min_p": (0.0, 1.0),
}

Ids = tuple[NonNegativeInt, ...]


class Rules(BaseModel, frozen=True):
    """The part of a generation config that is fixed when compiling. `rules.hpp` applies it."""

    min_length: NonNegativeInt = 0  # These count the prompt too, and 0 means no limit.
    max_length: NonNegativeInt = 0
    forced_first: Ids = ()
    forced_last: Ids = ()
    suppressed: Ids = ()
    suppressed_first: Ids = ()
    # Each of these acts on its last token, where the text ends with the ones before that.
    banned_sequences: tuple[Ids, ...] = ()
    biased_sequences: tuple[tuple[Ids, float], ...] = ()
    renormalizes: bool = False


class Chat(BaseModel, frozen=True):
    """A model's chat template. The bundle has chat functions unless there is a `refusal`."""

    refusal: str | None = None  # Why the template could not be compiled.
    template: str = ""  # Its Jinja source, which only verification runs.
    tokens: dict[str, str] = {}  # Its variables, such as `bos_token`.
    # The bundle refuses a message of such a role that holds the phrase, or that is blank.
    phrases: tuple[tuple[str, str], ...] = ()
    never_blank: tuple[str, ...] = ()


class Generation(BaseModel, frozen=True):
    settings: Settings = Settings()
    rules: Rules = Rules()
    chat: Chat | None = None
    max_reply_tokens: int = AS_CONFIGURED  # The default of `max_tokens` in a chat.
    probabilities: bool = False  # Whether the scores are probabilities, and not logits.

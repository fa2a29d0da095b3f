"""A chat template as a state machine over the roles of the messages. `chat.hpp` runs the same one.

Each message moves the machine to its next state, and writes some pieces: fixed texts, and contents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from glowbridge.bundle.generation import CHAT_ROLES
from glowbridge.text.chat.template import Message
from glowbridge.text.tokenizer.tables import Tables


class Content(NamedTuple):
    """A piece that stands for a message's content."""

    of_first: bool  # Whether it is the first message's, which may be merged into a later turn.
    trims_left: bool
    trims_right: bool


Piece = str | Content


class State(NamedTuple):
    """What a template can be expected to remember of the messages so far."""

    has_system: bool = False  # whether the first is a system message
    number: int = 0  # How many there are. From 2 on, it only tells even from odd.
    last_role: str = ""

    def after(self, role: str) -> "State":
        has_system = self.has_system or (self.number == 0 and role == "system")
        return State(has_system, 2 if self.number == 3 else self.number + 1, role)


class Transition(NamedTuple):
    state: State
    role: str
    is_last: bool


class Action(IntEnum):
    """What happens to a content that holds a phrase that the template looks for."""

    KEEP_AFTER = 0  # Only what follows it stays, as when a reply's reasoning is dropped.
    KEEP_AFTER_NEWLINES = 1  # The same, without the newlines that follow it.
    REFUSE = 2


def transitions_of(roles: Sequence[str]) -> Iterator[Transition]:
    state = State()
    for count, role in enumerate(roles, 1):
        yield Transition(state, role, count == len(roles))
        state = state.after(role)


@dataclass
class ChatTables:
    pieces: dict[Transition, tuple[Piece, ...]]  # A transition that is missing is not allowed.
    phrases: dict[tuple[str, str], Action] = field(default_factory=dict)  # by role and phrase
    never_blank: set[str] = field(default_factory=set)  # roles

    @property
    def refused_phrases(self) -> list[tuple[str, str]]:
        return [key for key, action in self.phrases.items() if action == Action.REFUSE]

    @property
    def overhead(self) -> int:
        """The most bytes of fixed text that one message adds."""
        texts = (
            [piece for piece in each if isinstance(piece, str)] for each in self.pieces.values()
        )
        return max(len("".join(each).encode()) for each in texts)

    def render(self, messages: Sequence[Message]) -> str | None:
        """The conversation's text, or None if it is refused."""
        contents = [self._content(*message) for message in messages]
        text = ""
        for transition, own in zip(transitions_of([m[0] for m in messages]), contents, strict=True):
            if transition not in self.pieces or own is None:
                return None
            for piece in self.pieces[transition]:
                if isinstance(piece, Content):
                    content = (contents[0] or "") if piece.of_first else own
                    content = content.lstrip() if piece.trims_left else content
                    text += content.rstrip() if piece.trims_right else content
                else:
                    text += piece
        return text

    def _content(self, role: str, content: str) -> str | None:
        for (its_role, phrase), action in self.phrases.items():
            if its_role == role and phrase in content:
                if action == Action.REFUSE:
                    return None
                content = content.split(phrase)[-1]
                content = content.lstrip("\n") if action == Action.KEEP_AFTER_NEWLINES else content
        return None if role in self.never_blank and not content.strip() else content

    def define(self, tables: Tables) -> dict[str, str]:
        """Adds the arrays to `tables`, and returns the fields of the C++ struct `ChatTemplate`."""
        states = list(dict.fromkeys([State(), *(transition.state for transition in self.pieces)]))
        fixed = (piece for each in self.pieces.values() for piece in each if isinstance(piece, str))
        texts = list(dict.fromkeys([*fixed, *(phrase for _, phrase in self.phrases)]))

        def number(piece: Piece) -> int:
            if isinstance(piece, str):
                return texts.index(piece)
            return ~(piece.of_first + 2 * piece.trims_left + 4 * piece.trims_right)

        starts: list[int] = []
        records: list[int] = []
        for state in states:
            for transition in (Transition(state, r, x) for r in CHAT_ROLES for x in (False, True)):
                pieces, following = self.pieces.get(transition), state.after(transition.role)
                starts.append(-1 if pieces is None else len(records))
                if pieces is not None:
                    target = 0 if transition.is_last else states.index(following)
                    records += [target, len(pieces), *map(number, pieces)]
        phrases = [
            number
            for (role, phrase), action in self.phrases.items()
            for number in (CHAT_ROLES.index(role), texts.index(phrase), int(action))
        ]
        return {
            "texts": tables.strings("ChatTexts", [text.encode() for text in texts]),
            "transitions": tables.array("ChatTransitions", "int32_t", starts),
            "records": tables.array("ChatRecords", "int32_t", records),
            "phrases": f"{{{tables.array('ChatPhrases', 'int32_t', phrases)}, {len(phrases)}}}",
            "never_blank": str(sum(1 << CHAT_ROLES.index(role) for role in self.never_blank)),
        }

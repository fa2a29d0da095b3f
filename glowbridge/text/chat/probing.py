"""Learns a chat template's tables by rendering conversations whose contents are markers.

Whatever the tables accept, they must render exactly as the template does. What they can't, they
refuse: one order of roles, one phrase in a message, or else the whole template.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from glowbridge.bundle.generation import CHAT_ROLES, Chat
from glowbridge.text.chat.conversations import Roles, all_orders, seeded_conversations, usual_orders
from glowbridge.text.chat.tables import (
    Action,
    ChatTables,
    Content,
    Piece,
    Transition,
    transitions_of,
)
from glowbridge.text.chat.template import Message, Template, UnsupportedTemplateError, find_template
from glowbridge.text.tokenizer import Vocabulary

# A marker has a rare space on each side, which shows whether that side is trimmed.
_MARKER = "\u2004zQ{}Qz\u2004"
_FOUND_MARKER = re.compile("(\u2004?)zQ([0-9]+)Qz(\u2004?)")
_LONGEST_ORDER = 5  # Conversations this long reach every transition.
_CHECKS = 300


@dataclass(frozen=True)
class ChatPlan:
    chat: Chat  # for the manifest
    tables: ChatTables | None  # None if the template is refused


def plan_chat(given: Path | None, vocabulary: Vocabulary) -> ChatPlan | None:
    """Returns None if the model has no chat template."""
    try:
        if (chat := find_template(given, vocabulary)) is None:
            return None
        tables = learn_tables(Template(chat))
    except UnsupportedTemplateError as error:
        name = f"the chat template {given.name}" if given else "the model's chat template"
        return ChatPlan(Chat(refusal=f"{name} {error}"), None)
    limits = {
        "phrases": tuple(tables.refused_phrases),
        "never_blank": tuple(sorted(tables.never_blank)),
    }
    return ChatPlan(chat.model_copy(update=limits), tables)


def describe_chat(chat: Chat) -> Iterator[str]:
    """Yields the lines of the report."""
    if chat.refusal:
        yield f"the bundle can't chat, since {chat.refusal}; --chat-template FILE gives another."
        return
    yield "the bundle chats, with the model's template; --raw only continues a text."
    for role in chat.never_blank:
        yield f"a blank {role} message is an error, since the template treats it specially."
    for role, phrase in chat.phrases:
        yield f"{phrase!r} in a message of the {role} is an error, since the template looks for it."


def learn_tables(template: Template) -> ChatTables:
    """The tables take every order of roles that the template does, or else only the usual ones."""
    if template.render([("user", "Hello")]) is None:
        raise UnsupportedTemplateError(f"fails on a user's message ({template.last_error})")
    usual = _learn(template, usual_orders(4))
    with suppress(UnsupportedTemplateError):
        every = _learn(template, all_orders(_LONGEST_ORDER))
        if (every.phrases, every.never_blank) == (usual.phrases, usual.never_blank):
            return every
    return usual


def _learn(template: Template, orders: Sequence[Roles]) -> ChatTables:
    pieces: dict[Transition, tuple[Piece, ...]] = {}
    accepted = []
    for roles in orders:
        if (text := template.render(_marked(roles))) is not None:
            pieces = dict(zip(transitions_of(roles), _split(text, roles), strict=True)) | pieces
            accepted.append(roles)
    tables = ChatTables(pieces)
    _check(template, tables, map(_marked, [*orders, *usual_orders(12)]))
    samples = [*usual_orders(2), *accepted[:: len(accepted) // 6 + 1]]
    for role in CHAT_ROLES:
        if _difference(template, tables, _with_contents(samples, role, ["", " \n"])):
            tables.never_blank.add(role)
        for phrase in template.strings():
            _learn_phrase(template, tables, samples, role, phrase)
    _check(template, tables, seeded_conversations(_CHECKS, template.strings()))
    return tables


def _marked(roles: Roles) -> list[Message]:
    return [(role, _MARKER.format(index)) for index, role in enumerate(roles)]


def _split(text: str, roles: Roles) -> list[tuple[Piece, ...]]:
    """Gives each message the pieces up to its own content, and the last message the rest.

    A system message at the start gets none, since its content may come in any later turn.
    """
    parts = _FOUND_MARKER.split(text)
    shares: list[list[Piece]] = [[] for _ in roles]
    pending: list[Piece] = [parts[0]]
    for at in range(1, len(parts), 4):
        left, index, right, after = parts[at : at + 4]
        is_merged = index == "0" and roles[0] == "system"
        pending.append(Content(is_merged, trims_left=not left, trims_right=not right))
        if not is_merged:
            shares[min(int(index), len(roles) - 1)] += pending
            pending = []
        pending.append(after)
    shares[-1] += pending
    return [tuple(piece for piece in share if piece != "") for share in shares]


def _learn_phrase(
    template: Template, tables: ChatTables, samples: Sequence[Roles], role: str, phrase: str
) -> None:
    """Adds the first action that fits, if the template treats a content with `phrase` specially."""
    contents = [phrase, f"{phrase} b", f"a {phrase}", f"a{phrase}b{phrase}\n\n c"]
    for action in Action:
        if not _difference(template, tables, _with_contents(samples, role, contents)):
            return
        tables.phrases[role, phrase] = action


def _with_contents(
    orders: Sequence[Roles], role: str, contents: Sequence[str]
) -> Iterator[list[Message]]:
    for roles in (roles for roles in orders if role in roles):
        for content in contents:
            yield [(each, content if each == role else marker) for each, marker in _marked(roles)]


def _difference(
    template: Template, tables: ChatTables, conversations: Iterable[list[Message]]
) -> list[Message] | None:
    """The first conversation that the tables accept, and don't render as the template does."""
    for messages in conversations:
        if (text := tables.render(messages)) is not None and text != template.render(messages):
            return messages
    return None


def _check(template: Template, tables: ChatTables, conversations: Iterable[list[Message]]) -> None:
    if messages := _difference(template, tables, conversations):
        roles = ", ".join(role for role, _ in messages)
        raise UnsupportedTemplateError(
            "does more than put fixed text around the messages: it changes or moves their "
            f"contents, or depends on their number or length, as with the roles {roles}"
        )

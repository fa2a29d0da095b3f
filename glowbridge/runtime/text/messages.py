"""Checks the messages of a chat, which come as transformers takes them, and explains its errors."""

from collections.abc import Iterable, Mapping, Sequence

from glowbridge.bundle.generation import CHAT_ROLES, Chat
from glowbridge.bundle.text import TextStatus
from glowbridge.core.errors import InputError
from glowbridge.runtime.text.ffi import as_utf8, check

Messages = Sequence[tuple[int, bytes]]  # each one's role, as its number in C, and its content
_FORM = "such as [{'role': 'user', 'content': 'Hello'}]"


def parse_messages(given: Iterable[Mapping[str, str]]) -> Messages:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"a chat takes a list of messages, {_FORM}, not {given!r:.60}")
    messages = []
    for index, message in enumerate(given):
        if not isinstance(message, Mapping) or not message.keys() >= {"role", "content"}:
            raise InputError(f"message {index} needs a role and a content, {_FORM}")
        # A template may read any other key, such as `tool_calls`, and the tables can't.
        if others := [k for k, value in message.items() if k not in ("role", "content") and value]:
            raise InputError(f"message {index} has {others[0]!r:.60}, which is not supported")
        if (role := message["role"]) not in CHAT_ROLES:
            raise InputError(
                f"message {index} has the role {role!r:.60}; use 'system', 'user' or 'assistant'"
            )
        messages.append((CHAT_ROLES.index(role), as_utf8(message["content"])))
    if not messages:
        raise InputError(f"a chat needs at least one message, {_FORM}")
    return messages


def check_chat(status: int, chat: Chat, messages: Messages) -> None:
    """Raise `InputError` unless `status` is success, and name the message at fault if one is."""
    if status == TextStatus.BAD_ROLES:
        roles = ", ".join(CHAT_ROLES[role] for role, _ in messages)
        raise InputError(
            f"the bundle's chat template doesn't take the roles {roles:.200}. The usual order is "
            "a system message if the model has those, and then the user and the assistant in turn, "
            "starting and ending with the user"
        )
    if status == TextStatus.BAD_CONTENT:
        causes = (
            f"message {index} holds {phrase!r}"
            for index, (role, content) in enumerate(messages)
            for its_role, phrase in chat.phrases
            if its_role == CHAT_ROLES[role] and phrase.encode() in content
        )
        blank = f"a message of the role {' or '.join(chat.never_blank)} is blank"
        raise InputError(
            f"{next(causes, blank)}, which the chat template treats in a way that the bundle can't"
        )
    check(status)

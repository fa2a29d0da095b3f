"""Checks a bundle's chat against `apply_chat_template` in transformers, and against fresh runs."""

from collections.abc import Sequence

from glowbridge.bundle.generation import Chat
from glowbridge.core.errors import InputError
from glowbridge.runtime import Bundle
from glowbridge.text.chat.conversations import seeded_conversations, usual_orders
from glowbridge.text.chat.template import Message, Template
from glowbridge.verify.comparison.comparator import Mismatch
from glowbridge.verify.text.tensor_calls import TensorCalls

_REPLY_TOKENS = 2


def check_chat(calls: TensorCalls, chat: Chat, conversations: int) -> None:
    """Raise `Mismatch` if the bundle's tokens or replies are wrong."""
    bundle, library = calls.bundle, calls.library(calls.bundle.manifest.name)
    template = Template(chat, library)
    for roles in usual_orders(2):
        messages = [(role, f"Hello{index}") for index, role in enumerate(roles)]
        _compare(messages, _encoded(bundle, messages), template.encode(messages))
    for messages in seeded_conversations(conversations):
        if (ids := _encoded(bundle, messages)) is not None:  # The bundle may refuse an odd one.
            _compare(messages, ids, template.encode(messages))

    _check_replies(bundle)


def _check_replies(bundle: Bundle) -> None:
    """The second of two equal calls goes on from the cache, and must give the same reply."""
    question = [("user", "Hello")]
    ids, capacity = _encoded(bundle, question), bundle.manifest.capacity
    if ids and len(ids) + _REPLY_TOKENS <= (capacity or len(ids) + _REPLY_TOKENS):
        fresh, again = (
            bundle.chat(_as_dicts(question), _REPLY_TOKENS, temperature=0, beams=1)
            for _ in range(2)
        )
        if fresh != again:
            raise Mismatch(f"it replies {fresh!a:.100}, and then {again!a:.100} from its cache")


def _as_dicts(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in messages]


def _encoded(bundle: Bundle, messages: Sequence[Message]) -> list[int] | None:
    try:
        return bundle.encode_chat(_as_dicts(messages))
    except InputError:
        return None


def _compare(messages: Sequence[Message], actual: object, expected: object) -> None:
    if actual != expected:
        raise Mismatch(
            f"for the conversation {messages!a:.300} it gives the tokens {actual!s:.200}, and "
            f"apply_chat_template gives {expected!s:.200}"
        )

"""Recognizes the usual names for a state input and for the output that holds its next value.

Pairing uses these only where the graph itself doesn't show a pair.
"""

from glowbridge.core.strings import name_words

_EARLIER = frozenset({"past", "prev", "previous", "old", "init", "initial"})
_LATER = frozenset({"out", "output", "present", "new", "next", "updated", "final"})
_INPUT = frozenset({"in", "input"})
# `audio_in` and `audio_out` aren't state, so an in/out pair also needs one of these words.
_STATE = frozenset(
    {"h", "c", "hx", "cx", "hidden", "cell", "state", "states", "cache", "caches"}
    | {"mem", "memory", "buffer", "history"}
)


def names_match(input_name: str, output_name: str) -> bool:
    """Returns whether the output is named as the input's next value: `x_out`, `stateN`, `hn`."""
    before = name_words(input_name.replace("past_key_values", "past"))
    after = name_words(output_name.replace("present_key_values", "present"))
    stem = [word for word in before if word not in _EARLIER | _INPUT]
    is_state = not _STATE.isdisjoint(stem)
    if is_state and output_name.lower() == f"{input_name.lower().removesuffix('0')}n":
        return True
    if _LATER.isdisjoint(after) or stem != [word for word in after if word not in _LATER]:
        return False
    if all(map(str.isdigit, stem)):
        return "past" in before and "present" in after
    # Models return a mask for the next model to use, and not for their own next call.
    return is_state or (_INPUT.isdisjoint(before) and "mask" not in before)


def sounds_like_state(name: str) -> bool:
    return not (_STATE | _EARLIER).isdisjoint(name_words(name))

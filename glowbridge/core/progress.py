"""How long work tells its caller where it is."""

from collections.abc import Callable

# Called with a short phrase in the present tense: "compiling 52 layers", "verifying step 40/200".
Progress = Callable[[str], None]


def silent(_message: str) -> None:
    """The Progress of a caller who doesn't want any."""

"""The callback through which long-running stages report their progress."""

from collections.abc import Callable

# Called with a short phrase in the present tense: "compiling 52 layers", "verifying step 40/200".
Progress = Callable[[str], None]


def silent(_message: str) -> None:
    """Ignore a progress message."""

"""Phrases that the readers' errors share."""

import contextlib
import difflib
from collections.abc import Collection, Iterator

from glowbridge.errors import GlowbridgeError, ModelError
from glowbridge.wording import listing

_MAX_DETAIL = 400


def closest(name: str, known: Collection[str]) -> str:
    """The names in `known` that were most likely meant."""
    containing = sorted((other for other in known if name in other), key=len)[:3]
    similar = difflib.get_close_matches(name, known, n=5, cutoff=0)
    return listing(map(repr, dict.fromkeys([*containing, *similar])))


@contextlib.contextmanager
def blame(failure: str, remedy: str = "") -> Iterator[None]:
    """Turn whatever a framework or the user's code raises into one error."""
    try:
        yield
    except GlowbridgeError:
        raise
    except (Exception, SystemExit) as error:  # Training scripts parse arguments when imported.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        lines = str(cause).strip().splitlines() or [""]
        # TorchScript's errors are tracebacks, which end with the cause.
        detail = lines[-1 if "Traceback of TorchScript" in str(cause) else 0][:_MAX_DETAIL]
        message = f"{failure}: {type(cause).__name__}: {detail}"
        raise ModelError(f"{message.rstrip('. ')}. {remedy}" if remedy else message) from error

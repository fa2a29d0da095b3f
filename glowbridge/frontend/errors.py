"""Turns exceptions from a framework or from the user's code into a one-line `ModelError`."""

import contextlib
from collections.abc import Iterator

from glowbridge.core.errors import GlowbridgeError, ModelError

_MAX_DETAIL = 400


@contextlib.contextmanager
def wrap_errors(failure: str, remedy: str = "") -> Iterator[None]:
    """Re-raises any foreign exception as a `ModelError` that reads "failure: cause. remedy"."""
    try:
        yield
    except GlowbridgeError:
        raise
    # A training script may exit when it is imported, because it parses the command line.
    except (Exception, SystemExit) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        lines = str(cause).strip().splitlines() or [""]
        # A TorchScript error is a traceback, so its cause is on the last line.
        detail = lines[-1 if "Traceback of TorchScript" in str(cause) else 0][:_MAX_DETAIL]
        message = f"{failure}: {type(cause).__name__}: {detail}"
        raise ModelError(f"{message.rstrip('. ')}. {remedy}" if remedy else message) from error

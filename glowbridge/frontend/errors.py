"""Turns what a framework or the user's code raises into one of our errors."""

import contextlib
from collections.abc import Iterator

from glowbridge.core.errors import GlowbridgeError, ModelError

_MAX_DETAIL = 400


@contextlib.contextmanager
def wrap_errors(failure: str, remedy: str = "") -> Iterator[None]:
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

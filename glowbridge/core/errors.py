"""The exceptions for failures that a user can cause.

Each message names the cause, the layer or file, and the fix.
"""

from collections.abc import Iterable
from dataclasses import dataclass


class GlowbridgeError(Exception):
    """The base of all errors; the command line prints these without a traceback."""


class UsageError(GlowbridgeError):
    """A flag or argument is wrong, whatever the model holds."""


class ModelError(GlowbridgeError):
    """The model can't be read or compiled."""


class BundleError(GlowbridgeError):
    """A bundle can't be written, opened or run on this machine."""


class InputError(GlowbridgeError):
    """An array given to a bundle has the wrong name, shape, type or values."""


class ToolError(GlowbridgeError):
    """An outside program is missing or failed."""


class VerificationError(GlowbridgeError):
    """The bundle does not compute what the model does."""


@dataclass(frozen=True)
class Blocker:
    """One reason why a model can't be compiled."""

    subject: str  # In the user's own names, such as "layer 'fc1' (Gemm)" or "input 'image'".
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}. {self.remedy}."


class BlockedError(ModelError):
    """All the blockers that a stage found, so that one run names them together."""

    def __init__(self, blockers: Iterable[Blocker]) -> None:
        self.blockers = tuple(blockers)
        super().__init__(self.blockers)

    def __str__(self) -> str:
        return "\n".join(["the model can't be compiled:", *(f"  {b}" for b in self.blockers)])

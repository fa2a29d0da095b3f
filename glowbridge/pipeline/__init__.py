"""Strings the stages together. The command line and the Python API both call this."""

from glowbridge.pipeline.compiling import Compilation, compile_model, normalize_model
from glowbridge.pipeline.examining import reopen, verify_again

__all__ = ["Compilation", "compile_model", "normalize_model", "reopen", "verify_again"]

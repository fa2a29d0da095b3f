"""Strings the stages together. The command line and the Python API both call this."""

from glowbridge.pipeline.driver import Compilation, compile_model, normalize_model
from glowbridge.pipeline.reverification import verify_existing_bundle

__all__ = ["Compilation", "compile_model", "normalize_model", "verify_existing_bundle"]

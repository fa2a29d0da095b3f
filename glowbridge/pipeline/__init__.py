"""Runs the stages in order: load, normalize, quantize, compile, verify and write.

The command line and the Python API both call this package. Start with `driver.py`.
"""

from glowbridge.pipeline.driver import Compilation, compile_model, normalize_model
from glowbridge.pipeline.reverification import verify_existing_bundle

__all__ = ["Compilation", "compile_model", "normalize_model", "verify_existing_bundle"]

"""Verification: runs a compiled bundle and compares it with the user's original model.

This is the last stage of a compile, and all of `glowbridge verify`. Start reading at `driver.py`.
"""

from glowbridge.verify.driver import verify_bundle
from glowbridge.verify.localization.localizer import BuildRecipe
from glowbridge.verify.report import Verification
from glowbridge.verify.text.end_to_end import with_text_checked

__all__ = ["BuildRecipe", "Verification", "verify_bundle", "with_text_checked"]

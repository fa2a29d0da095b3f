"""Runs a bundle's shipped object and compares it with the model as it was given."""

from glowbridge.verify.driver import verify_bundle
from glowbridge.verify.localization.localizer import BuildRecipe
from glowbridge.verify.report import Verification
from glowbridge.verify.text.end_to_end import with_text_checked

__all__ = ["BuildRecipe", "Verification", "verify_bundle", "with_text_checked"]

"""Runs a bundle's shipped object and compares it with the model as it was given."""

from glowbridge.verify.faults import BuildRecipe
from glowbridge.verify.report import Verification
from glowbridge.verify.text_path import with_text_checked
from glowbridge.verify.verdict import verify_bundle

__all__ = ["BuildRecipe", "Verification", "verify_bundle", "with_text_checked"]

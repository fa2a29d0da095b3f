"""Runs a bundle's shipped object and compares it with the model as it was given."""

from glowbridge.verify.faults import Making
from glowbridge.verify.report import Verification
from glowbridge.verify.subject import Subject
from glowbridge.verify.text_path import with_text_checked
from glowbridge.verify.verdict import verify_bundle

__all__ = ["Making", "Subject", "Verification", "verify_bundle", "with_text_checked"]

"""Turns a compiled object into a bundle's files: the header, the C++ loader and the manifest."""

from glowbridge.bundle.loader.assembly import Extension, assemble, without_trial_object

__all__ = ["Extension", "assemble", "without_trial_object"]

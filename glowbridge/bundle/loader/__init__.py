"""Generates a bundle's files from a back end's object: C header, C++ loader and manifest."""

from glowbridge.bundle.loader.assembly import Extension, assemble, without_trial_object

__all__ = ["Extension", "assemble", "without_trial_object"]

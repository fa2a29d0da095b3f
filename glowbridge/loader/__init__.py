"""Turns a compiled object into a bundle's files: the header, the C++ loader and the manifest."""

from glowbridge.loader.assembly import assemble

__all__ = ["assemble"]

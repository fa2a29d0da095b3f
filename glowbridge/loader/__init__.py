"""Turns a compiled object into a bundle's files: the header, the C++ loader and the manifest."""

from glowbridge.loader.assembly import Extension, assemble
from glowbridge.loader.shipping import as_shipped

__all__ = ["Extension", "as_shipped", "assemble"]

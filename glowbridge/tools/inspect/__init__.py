"""What a model or a bundle holds, and everything that would block compiling it."""

from glowbridge.tools.inspect.contents import Inspection, ports_of
from glowbridge.tools.inspect.job import inspect_path

__all__ = ["Inspection", "inspect_path", "ports_of"]

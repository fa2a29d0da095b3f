"""`glowbridge inspect`: reports what a model or a bundle holds, and what blocks compiling it."""

from glowbridge.tools.inspect.driver import inspect_path
from glowbridge.tools.inspect.summary import Inspection, describe_lengths, describe_tensors

__all__ = ["Inspection", "describe_lengths", "describe_tensors", "inspect_path"]

"""Reads the command line of Glow's `model-compiler`, for scripts that were written for it."""

from glowbridge.stand_in.arguments import parse_arguments, usage
from glowbridge.stand_in.request import Request, in_glows_flags, make_request

__all__ = ["Request", "in_glows_flags", "make_request", "parse_arguments", "usage"]

"""Turns flags into options. The command line gives text; Python may give mappings instead."""

from glowbridge.flags.build import BuildFlags, parse_build_flags, parse_glow_flags
from glowbridge.flags.compiling import parse_compile_flags
from glowbridge.flags.model import (
    Assignments,
    Names,
    parse_model_flags,
    resolve_state_names,
    spell_model_flags,
)
from glowbridge.flags.quantizing import CalibrationFlag
from glowbridge.flags.text import parse_text_flags

__all__ = [
    "Assignments",
    "BuildFlags",
    "CalibrationFlag",
    "Names",
    "parse_build_flags",
    "parse_compile_flags",
    "parse_glow_flags",
    "parse_model_flags",
    "parse_text_flags",
    "resolve_state_names",
    "spell_model_flags",
]

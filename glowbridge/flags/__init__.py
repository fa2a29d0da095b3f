"""Turns flags into options. The command line gives text; Python may give mappings instead."""

from glowbridge.flags.build import BuildFlags, parse_build_flags, parse_glow_flags, parse_text_flags
from glowbridge.flags.model import (
    Assignments,
    Names,
    parse_model_flags,
    resolve_state_names,
    spell_model_flags,
)

__all__ = [
    "Assignments",
    "BuildFlags",
    "Names",
    "parse_build_flags",
    "parse_glow_flags",
    "parse_model_flags",
    "parse_text_flags",
    "resolve_state_names",
    "spell_model_flags",
]

"""All the flags of `compile`, dealt out to the functions that parse them."""

from collections.abc import Callable
from inspect import signature
from typing import Any, TypeVar

from glowbridge.flags.build import BuildFlags, parse_build_flags, parse_glow_flags
from glowbridge.flags.model import parse_model_flags
from glowbridge.flags.text import parse_text_flags
from glowbridge.options import ModelOptions

_T = TypeVar("_T")


def parse_compile_flags(**given: Any) -> tuple[ModelOptions, BuildFlags]:
    def parsed_by(parse: Callable[..., _T]) -> _T:
        return parse(**{name: given.pop(name) for name in signature(parse).parameters})

    options = parsed_by(parse_model_flags)
    glow, text = parsed_by(parse_glow_flags), parsed_by(parse_text_flags)
    return options, parse_build_flags(**given, glow=glow, text=text)

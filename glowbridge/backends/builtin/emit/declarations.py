"""Reads the names of parameters and members from the kernel headers, to label generated code.

The headers are the only place where these names are written. The patterns here rely on their
formatting, and `tests/builtin/test_generated_source.py` compares the result with Clang's parse.
"""

import re
from functools import cache
from typing import NamedTuple

from glowbridge.backends.builtin.emit.portable import joined_kernels

_TEMPLATE = r"^(?:template <(?P<template>[^>]*)>\n)?"
_STRUCT = r"struct %s(?: : (?P<base>\w+))? \{\n(?P<body>.*?)^\};"
_FUNCTION = r"\w[^\n(]* %s\((?P<parameters>[^)]*)\)"
_DATA_MEMBERS = re.compile(r"^  (?!static|using)(\w[^(){}=\n]*;)", re.MULTILINE)


class Declaration(NamedTuple):
    """The names that one C++ struct or function declares, in order."""

    template_parameters: list[str]
    # A struct's data members, after any base class, or a function's parameters. Each name maps to
    # the first word of its type.
    fields: dict[str, str]


@cache
def declaration(name: str) -> Declaration:
    """Returns the declaration of a top-level struct or function of the kernel headers."""
    pattern = f"{_TEMPLATE}(?:{_STRUCT % name}|{_FUNCTION % name})"
    found = re.search(pattern, _kernel_code(), re.MULTILINE | re.DOTALL)
    assert found, name
    base = {found["base"]: found["base"]} if found["base"] else {}
    fields = base | data_members(found["body"] or "") | _parameters(found["parameters"] or "")
    return Declaration(list(_parameters(found["template"] or "")), fields)


def data_members(body: str) -> dict[str, str]:
    """Returns the data members in a struct's body, each with the first word of its type."""
    lines = _DATA_MEMBERS.findall(body)
    return {name: line.split()[0] for line in lines for name in re.findall(r"(\w+)[,;]", line)}


def _parameters(text: str) -> dict[str, str]:
    return {words[-1]: words[0] for words in map(str.split, text.split(",")) if words}


@cache
def _kernel_code() -> str:
    return re.sub(r" *//.*", "", joined_kernels().decode())

"""Writes the C++ file: the shapes and functors, then one commented call for each layer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from glowbridge.backends.builtin.ir.calls import (
    Aggregate,
    Body,
    Call,
    Descriptor,
    Functor,
    Numbers,
    Operand,
)
from glowbridge.backends.builtin.ir.cpp import C_TYPES, template
from glowbridge.backends.builtin.ir.views import Buffer, View
from glowbridge.bundle.folder import BANNER
from glowbridge.bundle.state import StateLayout
from glowbridge.options import BuildOptions
from glowbridge.targets.symbols import versioned
from glowbridge.targets.toolchain import KERNELS_HEADER

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_REGIONS = {"constant": "weights", "input": "io", "output": "io", "activation": "work"}
# Compilers take more than linear time over one long function.
_CALLS_PER_FUNCTION = 200


@dataclass(frozen=True)
class _Statement:
    comment: str
    kernel: str
    arguments: list[str]
    fallible: bool
    flushes: bool


def emit(
    calls: Sequence[Call],
    offsets: dict[Buffer, int],
    options: BuildOptions,
    longest_step: int | None,
    state: StateLayout | None,
) -> str:
    speller = _Speller(offsets, fixed=options.optimize == "speed")
    main = speller.define(calls)
    return _TEMPLATES.get_template("layers.cpp.j2").render(
        options=options,
        longest_step=longest_step,
        state=state if state and state.is_checked_by_object(options.interface) else None,
        versioned=versioned,
        banner=BANNER,
        kernels=KERNELS_HEADER,
        descriptors=[(d.struct, name, _braced(d.members)) for d, name in speller.shapes.items()],
        functors=speller.functors,
        parts=speller.parts,
        main=main,
    )


def _comment(call: Call) -> str:
    # As JSON strings, the user's names can't end the comment or continue it.
    names = ", ".join(map(json.dumps, call.layers)) or "a copy to an output"
    shape = "x".join(map(str, call.result.shape)) if call.result else ""
    return f"{names} -> {shape}" if shape else names


def _braced(members: Numbers) -> str:
    return "{" + ", ".join(_braced(x) if isinstance(x, tuple) else str(x) for x in members) + "}"


class _Speller:
    """Spells operands, and names each distinct descriptor and functor once."""

    def __init__(self, offsets: dict[Buffer, int], fixed: bool) -> None:
        self._offsets, self._fixed = offsets, fixed
        self.shapes: dict[Descriptor, str] = {}
        self.functors: dict[str, str] = {}  # definition -> name
        self.parts: dict[str, list[_Statement]] = {}  # functions, each after those that it calls

    def define(self, calls: Sequence[Call]) -> list[str]:
        """The names of new functions that make the calls between them."""
        statements = [
            _Statement(
                _comment(call),
                call.kernel,
                list(map(self.spell, call.operands)),
                call.fallible,
                call.flushes,
            )
            for call in calls
        ]
        names = []
        for first in range(0, len(statements), _CALLS_PER_FUNCTION):
            names.append(f"layers{len(self.parts)}")
            self.parts[names[-1]] = statements[first : first + _CALLS_PER_FUNCTION]
        return names

    def spell(self, operand: Operand) -> str:
        match operand:
            case None:
                return "nullptr"
            case str():
                return operand
            case View(buffer=buffer):
                offset = self._offsets[buffer] + operand.offset * buffer.dtype.itemsize
                return f"at<{C_TYPES[buffer.dtype]}>({_REGIONS[buffer.role]}, {offset})"
            case Descriptor():
                name = self.shapes.setdefault(operand, f"kShape{len(self.shapes)}")
                return f"StaticShape<{name}>{{}}" if self._fixed else f"&{name}"
            case Body():
                return f"Block<{', '.join(self.define(operand.calls))}>{{weights, io, work}}"
        return self._type_of(operand) + self._members_of(operand)

    def _members_of(self, struct: Functor | Aggregate) -> str:
        # The outer struct already says which of the kernels' structs lie inside it.
        members = (
            self._members_of(x) if isinstance(x, Aggregate) else self.spell(x)
            for x in struct.members
        )
        return f"{{{', '.join(members)}}}"

    def _type_of(self, struct: Functor | Aggregate) -> str:
        if isinstance(struct, Aggregate):
            types = [x if isinstance(x, str | bool) else self._type_of(x) for x in struct.types]
            return template(struct.struct, *types)
        return self.functors.setdefault(struct.definition, f"{struct.title}{len(self.functors)}")

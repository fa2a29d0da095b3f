"""A static bound on the stack, from the frame sizes and calls that an ELF object records."""

import io
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from elftools.construct.lib.container import Container
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import Symbol, SymbolTableSection

from glowbridge.targets import Target

# The firmware's own libraries supply these, so their frames are allowances and not measurements.
HELPER_ALLOWANCE = 192  # soft float, division, memcpy and the like
MATHS_ALLOWANCE = 1024  # sinf, for one, keeps large tables on the stack to reduce its argument
_HELPER = re.compile(r"_.*|mem.*|(sqrt|floor|ceil|trunc|round|rint|nearbyint)f?")


def library_calls(object_code: bytes, target: Target) -> tuple[str, ...] | None:
    """The symbols that the object leaves to the linker; None where they aren't read."""
    if target.object_format != "ELF":
        return None
    symbols = _symbols(ELFFile(io.BytesIO(object_code)))
    return tuple(sorted({s.name for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"}))


def stack_bound(object_code: bytes, entry: str, target: Target) -> int | None:
    """The most that a call of `entry` can take; None if a frame on the way has no known size.

    Each function has a section of its own, so each call is a relocation between two of them.
    """
    if target.frame_slack is None:
        return None
    elf = ELFFile(io.BytesIO(object_code))
    symbols = _symbols(elf)
    functions = {
        index
        for index, section in enumerate(elf.iter_sections())
        if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR and section["sh_size"]
    }
    frames = dict(_frames(elf))
    if not functions <= frames.keys():
        return None

    callees: dict[int, set[int]] = {function: set() for function in functions}
    deepest = dict.fromkeys(functions, 0)  # below each function's own frame
    for caller, reference in _references(elf, functions):
        symbol = symbols[reference["r_info_sym"]]
        place = symbol["st_shndx"]
        if place == "SHN_UNDEF" and symbol.name:
            deepest[caller] = max(deepest[caller], _allowance(symbol.name))
        elif place in functions and (place != caller or symbol["st_info"]["type"] == "STT_FUNC"):
            callees[caller].add(place)

    bounds: dict[int, int] = {}
    try:
        for function in TopologicalSorter(callees).static_order():
            below = max([deepest[function], *(bounds[callee] for callee in callees[function])])
            bounds[function] = frames[function] + target.frame_slack + below
    except CycleError:
        return None
    return next(bounds[symbol["st_shndx"]] for symbol in symbols if symbol.name == entry)


def _allowance(name: str) -> int:
    return HELPER_ALLOWANCE if _HELPER.fullmatch(name) else MATHS_ALLOWANCE


def _symbols(elf: ELFFile) -> list[Symbol]:
    tables = (s for s in elf.iter_sections() if isinstance(s, SymbolTableSection))
    return [symbol for table in tables for symbol in table.iter_symbols()]


def _frames(elf: ELFFile) -> Iterator[tuple[int, int]]:
    """A `.stack_sizes` section is linked to its function's, and holds an address and a LEB128."""
    for section in elf.iter_sections():
        if section.name == ".stack_sizes":
            digits = section.data()[elf.elfclass // 8 :]
            if all(byte & 0x80 for byte in digits[:-1]):  # or it describes several functions
                size = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(digits))
                yield section["sh_link"], size


def _references(elf: ELFFile, functions: set[int]) -> Iterator[tuple[int, Container]]:
    for section in elf.iter_sections():
        if isinstance(section, RelocationSection) and section["sh_info"] in functions:
            for relocation in section.iter_relocations():
                yield section["sh_info"], relocation.entry

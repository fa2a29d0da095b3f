"""Reads what a back end needs to know of an ELF object."""

import io

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile


def code_size(object_code: bytes) -> int:
    """The bytes that a linker takes from it: code and tables, not symbols or relocations."""
    sections = ELFFile(io.BytesIO(object_code)).iter_sections()
    return sum(s["sh_size"] for s in sections if s["sh_flags"] & SH_FLAGS.SHF_ALLOC)

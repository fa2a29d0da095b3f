"""Joins the kernel headers into one file, so that generated C++ needs no include path.

The object is compiled with this file, and `--emit-source` ships it for the user's own compiler.
"""

import re
from graphlib import TopologicalSorter

from glowbridge.bundle.checksums import BANNER
from glowbridge.targets.toolchain import CPP_ROOT

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def joined_kernels() -> bytes:
    """Returns all the kernel headers as one, each after those that it includes."""
    texts = {path.name: path.read_text() for path in sorted((CPP_ROOT / "kernels").glob("*.hpp"))}
    order = TopologicalSorter({name: _INCLUDE.findall(text) for name, text in texts.items()})
    parts = (_INCLUDE.sub("", texts[n]).replace("#pragma once\n", "") for n in order.static_order())
    return "\n".join([f"// {BANNER}", *parts]).encode()

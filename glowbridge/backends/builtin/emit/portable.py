"""The generated C++ as files that stand alone, for a compiler of the user's choice."""

import re
from graphlib import TopologicalSorter

from glowbridge.bundle.folder import BANNER
from glowbridge.targets.toolchain import CPP_ROOT

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def joined_kernels() -> bytes:
    """Every kernel header in one, each after those that it includes."""
    texts = {path.name: path.read_text() for path in sorted((CPP_ROOT / "kernels").glob("*.hpp"))}
    order = TopologicalSorter({name: _INCLUDE.findall(text) for name, text in texts.items()})
    parts = (_INCLUDE.sub("", texts[n]).replace("#pragma once\n", "") for n in order.static_order())
    return "\n".join([f"// {BANNER}", *parts]).encode()

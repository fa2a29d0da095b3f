"""Makes a valid bundle name from any text.

The name is used as a C function, a header, a CMake target and a Python module, so it must be valid
and free in all of those.
"""

import hashlib
import keyword
import re
import unicodedata

from glowbridge.targets.reserved import is_reserved_globally, system_headers

_LONGEST = 64
_OWN = "main std gb pybind11 constantWeight mutableWeight activations"
_LINKER = "end etext edata"
_CMAKE = """
    all clean depend help install test package package_source preinstall edit_cache rebuild_cache
    list_install_components debug optimized general ALL_BUILD ZERO_CHECK RUN_TESTS INSTALL PACKAGE
    PUBLIC PRIVATE INTERFACE Makefile
"""
_PYTHON_TYPES = "digit sdigit twodigits stwodigits getter setter destructor inquiry"
_TAKEN = frozenset(f"{_OWN} {_LINKER} {_CMAKE} {_PYTHON_TYPES}".split())
# These are file names and macro prefixes, so they clash in upper and lower case alike.
_TAKEN_IN_ANY_CASE = re.compile(
    r"glow|python|frameobject|pythread|cxxabi|con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE
)
# A name that starts like this needs a prefix, since no suffix would make it usable.
_TAKEN_PREFIX = re.compile(r"\d|Py[A-Z_]|(?i:glowbridge(_|$))")


def bundle_name(text: str) -> str:
    """Return a C identifier like `text` that clashes with nothing. A usable `text` is unchanged."""
    decomposed = unicodedata.normalize("NFKD", text)
    letters = "".join(c for c in decomposed if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_]+", "_", letters).strip("_") or "model"
    if _TAKEN_PREFIX.match(name):
        name = f"model_{name}"
    if len(name) > _LONGEST:
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]
        name = f"{name[: _LONGEST - len(digest) - 1].rstrip('_')}_{digest}"
    return f"{name}_model" if _clashes(name) else name


def glow_identifier(name: str) -> str:
    """Turn `name` into a C identifier by Glow's rule."""
    spelling = re.sub(rb"\W", b"_", name.encode()).decode()
    return spelling if re.match(r"\D", spelling) else f"A{spelling}"


def _clashes(name: str) -> bool:
    return (
        name in _TAKEN
        or keyword.iskeyword(name)
        or bool(_TAKEN_IN_ANY_CASE.fullmatch(name))
        or name.lower() in system_headers()
        or is_reserved_globally(name)
    )

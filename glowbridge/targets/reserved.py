"""Names that already mean something to a C or C++ program.

The C library's names are read from the copies that `ziglang` carries, not from this machine's, so
that a model gets the same names everywhere.
"""

import re
from functools import cache
from pathlib import Path

import ziglang

_LIB = Path(ziglang.__file__).parent / "lib"
_INCLUDE = _LIB / "libc" / "include"

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue contract_assert decltype default defined delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace
    new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw true try typedef typeid typename typeof
    typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_PREDEFINED_MACROS = "linux unix i386 mips sparc sun NDEBUG WIN32 WIN64"
# In glibc's headers, but neither in musl's nor exported.
_GLIBC_EXTRAS = ("getumask", "issubnormal", "sigmask", "strndupa")


@cache
def _header_text() -> str:
    # musl's headers declare all of C and POSIX plainly, with no parameter names. tgmath.h only
    # wraps functions in macros.
    patterns = ("generic-musl/*.h", "generic-musl/*/*.h", "x86_64-linux-musl/bits/*.h")
    paths = [path for pattern in patterns for path in _INCLUDE.glob(pattern)]
    text = "\n".join(path.read_text("latin-1") for path in paths if path.stem != "tgmath")
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


@cache
def reserved_everywhere() -> frozenset[str]:
    """Keywords and macros, which not even a class's member can be called."""
    macros = re.findall(r"#\s*define\s+(\w+)", _header_text())
    return frozenset((*_KEYWORDS.split(), *_PREDEFINED_MACROS.split(), *macros))


@cache
def reserved_globally() -> frozenset[str]:
    """Those, and the C library's functions, variables and types."""
    text = _header_text()
    functions = re.findall(r"^\w[^(\n]*?\b(\w+) ?\(", text, flags=re.MULTILINE)
    others = re.findall(r"^(?:typedef|extern|}).*?\b(\w+)(?:\[.*\])?;$", text, flags=re.MULTILINE)
    # This file lists what glibc exports, each name ending in a zero byte.
    exported = (_LIB / "libc" / "glibc" / "abilists").read_text("latin-1")
    symbols = re.findall(r"[A-Za-z_][A-Za-z0-9_]{2,}(?=\0)", exported)
    return reserved_everywhere() | {*functions, *others, *symbols, *_GLIBC_EXTRAS}


@cache
def system_headers() -> frozenset[str]:
    """The stems of the headers that `#include <...>` finds, in lower case."""
    folders = (_INCLUDE / "generic-glibc", _INCLUDE / "generic-musl", _LIB / "include")
    return frozenset(path.stem.lower() for folder in folders for path in folder.glob("*.h"))

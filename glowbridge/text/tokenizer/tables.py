"""Writes a tokenizer's constant tables as C++ definitions.

Their types are described in cpp/include/glowbridge/text/tables.hpp.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from glowbridge.text.tokenizer.components import UnsupportedError
from glowbridge.text.tokenizer.unicode_data import POINTS, Replacements

_PER_LINE = 16
_BYTES_PER_LINE = 64
# Only letters and digits stay as they are, so that no token can end the literal or look like code.
_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if not bytes([byte]).isalnum()}


class Tables:
    """Collects C++ definitions.

    Each method adds one, or reuses an equal one, and returns its name.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._uses: Counter[str] = Counter()
        self.size = 0  # of the arrays, in bytes

    @property
    def definitions(self) -> list[str]:
        return [f"constexpr {kind} {name}{value};" for (kind, value), name in self._names.items()]

    def array(self, name: str, element: str, numbers: Iterable[float]) -> str:
        items = list(map(str, numbers)) or ["0"]  # C++ has no empty arrays.
        starts = range(0, len(items), _PER_LINE)
        lines = ",\n    ".join(", ".join(items[start : start + _PER_LINE]) for start in starts)
        size = len(items) * np.dtype(element.removesuffix("_t")).itemsize
        return self._define(name, element, f"[] = {{\n    {lines}}}", size)

    def text(self, name: str, text: str) -> str:
        """Defines a text as its code points and a terminating zero."""
        if "\0" in text:
            raise UnsupportedError(f"a zero character in {text!r:.60}")
        return self.array(name, "uint32_t", [*map(ord, text), 0])

    def ranges(self, name: str, values: Iterable[int]) -> str:
        """Run-length encodes `values`, which has one item for each code point in `POINTS`."""
        runs = itertools.groupby(zip(POINTS, values, strict=True), key=lambda pair: pair[1])
        starts, kept = zip(*(next(run) for _, run in runs), strict=True)
        return self.record(
            name,
            "Ranges",
            self.array(f"{name}Starts", "uint32_t", starts),
            self.array(f"{name}Values", "uint16_t", kept),
            len(starts),
        )

    def replacements(self, name: str, changes: Replacements) -> tuple[str, str]:
        """Defines the two tables of the `Replace` stage."""
        items = [1, 1]  # Rule 0 is the identity: one character, at a distance of 0.
        offsets: dict[tuple[int, ...], int] = {}
        rule_of = {}
        for point, result in sorted(changes.items()):
            # Results are stored as distances, so that neighbouring characters share a rule. A space
            # is stored as itself, since many characters map to it.
            rule = tuple(2 * ord(c) if c == " " else 2 * (ord(c) - point) + 1 for c in result)
            if rule not in offsets:
                offsets[rule] = len(items)
                items += [len(rule), *rule]
            rule_of[point] = offsets[rule]
        ranges = self.ranges(f"{name}RuleOf", (rule_of.get(point, 0) for point in POINTS))
        return ranges, self.array(f"{name}Rules", "int32_t", items)

    def strings(self, name: str, strings: Sequence[bytes]) -> str:
        offsets = itertools.accumulate(map(len, strings), initial=0)
        return self.record(
            name,
            "Strings",
            self._bytes(f"{name}Bytes", b"".join(strings)),
            self.array(f"{name}Offsets", "uint32_t", offsets),
            len(strings),
        )

    def lexicon(self, name: str, values: Mapping[str, int]) -> str:
        """Defines a map from strings to numbers, with its keys sorted for binary search."""
        keys = sorted(values)  # Code points sort in the same order as their UTF-8 bytes.
        return self.record(
            name,
            "Lexicon",
            self.strings(f"{name}Keys", [key.encode() for key in keys]),
            self.array(f"{name}Values", "uint32_t", map(values.__getitem__, keys)),
        )

    def pairs(self, name: str, element: str, width: int, rows: Sequence[tuple[int, ...]]) -> str:
        """Defines rows of `width` numbers, sorted for binary search by the first two."""
        numbers = self.array(f"{name}Rows", element, itertools.chain(*sorted(rows)))
        return self.record(name, f"Pairs<{element}, {width}>", numbers, len(rows))

    def _bytes(self, name: str, data: bytes) -> str:
        """Defines bytes as a string literal, which compiles many times faster than numbers."""
        starts = range(0, len(data) or 1, _BYTES_PER_LINE)
        lines = (data[start : start + _BYTES_PER_LINE].decode("latin-1") for start in starts)
        literal = "".join(f'\n    "{line.translate(_ESCAPES)}"' for line in lines)
        return self._define(name, "uint8_t", f"[] ={literal}", len(data) + 1)

    def record(self, name: str, kind: str, *fields: object) -> str:
        """Defines a struct of the C++ type `kind`."""
        return self._define(name, kind, f"{{{', '.join(map(str, fields))}}}")

    def _define(self, name: str, kind: str, value: str, size: int = 0) -> str:
        if (kind, value) not in self._names:
            self.size += size
            self._uses[name] += 1
            number = self._uses[name] if self._uses[name] > 1 else ""
            self._names[kind, value] = f"k{name}{number}"
        return self._names[kind, value]

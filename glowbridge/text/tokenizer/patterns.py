"""Parses the regular expressions of Split and Replace, which have Oniguruma's Ruby syntax.

Only the structure is read here. The library itself says which characters each class matches.
"""

import re
from dataclasses import dataclass
from functools import cache

from glowbridge.text.tokenizer import unicode_data
from glowbridge.text.tokenizer.components import UnsupportedError


@dataclass(frozen=True)
class Character:
    """One character of a class, which is given as a regular expression."""

    expression: str


@dataclass(frozen=True)
class Peek:
    """A test of the next character. At the end of the text, no class matches."""

    expression: str
    expected: bool


@dataclass(frozen=True)
class Start:
    """The start of the text."""


@dataclass(frozen=True)
class Series:
    parts: tuple["Pattern", ...] = ()


@dataclass(frozen=True)
class Choice:
    """Alternatives, of which the earlier ones are preferred."""

    options: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Pattern"
    least: int
    most: int | None
    lazy: bool = False


Pattern = Character | Peek | Start | Series | Choice | Repeat

_ESCAPE = r"\\(?:[pPx]\{[\w ^-]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[dDsSwWhHtnrfvae]|[\W_])"
_QUANTIFIER = re.compile(r"([?*+])([?+]?)|\{(\d+)\}|\{(?=,?\d)(\d*),(\d*)\}(\??)")
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_ANCHORS: dict[str, Pattern] = {
    r"\A": Start(),
    r"\z": Peek(r"[\s\S]", expected=False),
    "$": Peek(r"[^\n]", expected=False),
}


def parse_pattern(pattern: dict[str, str]) -> Pattern:
    """Parses the `pattern` of a component, which holds a "String" or a "Regex"."""
    ((syntax, source),) = pattern.items()
    if syntax == "String":
        parsed: Pattern = Series(tuple(Character(rf"\x{{{ord(c):x}}}") for c in source))
    else:
        parsed = _Parser(source).choice(ignore_case=False)
    escaped = re.findall(r"\\x\{([0-9a-fA-F]+)\}", source) if syntax == "Regex" else []
    if not all(map(unicode_data.is_listed, [*map(ord, source), *(int(e, 16) for e in escaped)])):
        raise refusal(source, "a private or unassigned character")
    if shortest_match(parsed) == 0:
        raise refusal(source, "a match that can be empty")
    return parsed


def refusal(source: str, feature: str) -> UnsupportedError:
    return UnsupportedError(f"the pattern {source!r:.200}, with {feature}")


def shortest_match(pattern: Pattern) -> int:
    """The fewest characters that the pattern can match."""
    match pattern:
        case Character():
            return 1
        case Series(parts):
            return sum(map(shortest_match, parts))
        case Choice(options):
            return min(map(shortest_match, options))
        case Repeat(body, least):
            return least * shortest_match(body)
    return 0


class _Parser:
    """A recursive-descent parser. The library has already checked that the pattern is valid."""

    def __init__(self, source: str) -> None:
        self._source, self._place = source, 0

    def choice(self, *, ignore_case: bool) -> Pattern:
        options = [self._series(ignore_case)]
        while self._take(r"\|"):
            options.append(self._series(ignore_case))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _take(self, expression: str | re.Pattern[str]) -> re.Match[str] | None:
        found = re.compile(expression).match(self._source, self._place)
        self._place = found.end() if found else self._place
        return found

    def _series(self, ignore_case: bool) -> Pattern:
        parts, first = [], self._place
        while not self._take(r"(?=[|)]|\Z)"):
            part = self._atom(ignore_case)
            while quantifier := self._take(_QUANTIFIER):
                part = self._repeated(part, quantifier)
            parts.append(part)
        # Oniguruma lets "ss" match "ß", and the reverse.
        folded = self._source[first : self._place].casefold()
        if ignore_case and any(letters in folded for letters in _long_foldings()):
            raise refusal(self._source, "letters whose other case has another length")
        return parts[0] if len(parts) == 1 else Series(tuple(parts))

    def _atom(self, ignore_case: bool) -> Pattern:
        if anchor := self._take(r"\\[Az]|\$"):
            return _ANCHORS[anchor[0]]
        if group := self._take(r"\((?:\?(:|i:|=|!)|(?![?*]))"):
            inner = self.choice(ignore_case=ignore_case or group[1] == "i:")
            self._take(r"\)")
            if group[1] not in ("=", "!"):
                return inner
            if not isinstance(inner, Character):
                raise refusal(self._source, "a look-ahead of more than one character")
            return Peek(inner.expression, expected=group[1] == "=")
        first = self._place
        if not (self._take_class() or self._take(rf"{_ESCAPE}|[^\\(^]")):
            raise refusal(self._source, f"the construct at {self._source[first : first + 4]!r}")
        expression = self._source[first : self._place]
        return Character(f"(?i:{expression})" if ignore_case else expression)

    def _take_class(self) -> bool:
        """Skips a class in brackets, which may hold others."""
        if not self._take(r"\[\^?\]?"):
            return False
        while not self._take(r"\]|\Z"):
            if not self._take_class():
                self._take(r"(?s)\\?.")
        return True

    def _repeated(self, body: Pattern, quantifier: re.Match[str]) -> Pattern:
        sign, mode, exact, low, high, lazy = quantifier.groups()
        if sign:
            least, most = _COUNTS[sign]
        else:
            least, most = int(exact or low or 0), int(exact or high) if exact or high else None
        if shortest_match(body) == 0 or (most is not None and most < least):
            raise refusal(self._source, f"the repetition {quantifier[0]!r} of that part")
        if mode != "+":
            return Repeat(body, least, most, lazy="?" in (mode, lazy))
        if not isinstance(body, Character):
            raise refusal(self._source, "a possessive repetition of more than one character")
        # A possessive repetition stops only where it can't go on.
        stop = Peek(body.expression, expected=False)
        return Choice((body, stop)) if most == 1 else Series((Repeat(body, least, most), stop))


@cache
def _long_foldings() -> set[str]:
    return {folded for folded in map(str.casefold, unicode_data.CHARACTERS) if len(folded) > 1}

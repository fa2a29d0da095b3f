"""Declares an option on a dataclass field, and parses what the user gave for all such fields."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from inspect import Parameter
from typing import Any

from glowbridge.core.errors import UsageError

Conversion = Callable[[Any], Any]


@dataclass(frozen=True)
class ValueType:
    """How an option's value is given. `parse` takes the flag and the value, text or Python."""

    parse: Callable[[str, Any], Any]
    command_line_type: Any = str
    default: Callable[[], Any] = lambda: None  # gives the field's value when the option is left out
    serialize: Conversion = lambda value: value  # for JSON, in a form that `parse` reads


@dataclass(frozen=True)
class Option:
    usage: str  # The flag, then its value's placeholder or choices, as in `--pad left|right`.
    help: str
    kind: ValueType
    is_recorded: bool  # whether a bundle keeps it, to read its model again
    panel: str  # Its heading in `--help`.

    @property
    def flag(self) -> str:
        return self.usage.split()[0].partition("/")[0]

    @property
    def keyword(self) -> str:
        """Its name in the Python API."""
        return self.flag.removeprefix("--").replace("-", "_")

    def parameter(self, annotation: object = Parameter.empty) -> Parameter:
        """It as a parameter of a function. None leaves the option out."""
        default = self.kind.default() if self.kind.command_line_type is bool else None
        return Parameter(
            self.keyword, Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )

    def parse(self, value: object) -> Any:
        choices = self.usage.partition(" ")[2].split("|")
        if choices[0].islower() and value not in choices:
            raise UsageError(f"{self.flag} takes {' or '.join(choices)}, not {value!r:.200}")
        return self.kind.parse(self.flag, value)


TEXT = ValueType(lambda _flag, value: value)


def option(usage: str, help: str, kind: ValueType = TEXT, *, recorded: bool = False) -> Any:
    """A dataclass field that users set with this flag, or with the keyword of the same name."""
    return field(default_factory=kind.default, metadata={"option": (usage, help, kind, recorded)})


def options_of(*records: Any) -> list[Option]:
    return [declared for record in records for declared in _by_field(record).values()]


def parse_fields(record: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values of those fields of the dataclass `record` whose options are given."""
    return {
        name: declared.parse(given[declared.keyword])
        for name, declared in _by_field(record).items()
        if given.get(declared.keyword) is not None
    }


def serialize_fields(options: Any) -> dict[str, Any]:
    """The recorded options as JSON, under the keywords that `parse_fields` takes."""
    return {
        declared.keyword: declared.kind.serialize(getattr(options, name))
        for name, declared in _by_field(options).items()
        if declared.is_recorded
    }


def reject_if_set(record: Any, parsed: Mapping[str, Any], reason: str) -> None:
    """Raise for the first option of `record` that is set, since what they all need is missing."""
    for name, declared in _by_field(record).items():
        if parsed.get(name) not in (None, False, (), {}):
            raise UsageError(f"{declared.flag} {reason}")


def reject_unknown_keywords(
    keywords: Iterable[str], known: Collection[Option], function: str
) -> None:
    for keyword in sorted(set(keywords) - {declared.keyword for declared in known}):
        raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}")


def _by_field(record: Any) -> dict[str, Option]:
    declared = (f for f in fields(record) if "option" in f.metadata)
    return {f.name: Option(*f.metadata["option"], panel=record.PANEL) for f in declared}

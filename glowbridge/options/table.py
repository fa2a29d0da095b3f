"""The machinery of the options table: `option` declares a field, and `parse_fields` fills it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from inspect import Parameter
from typing import Any

from glowbridge.core.errors import UsageError

Conversion = Callable[[Any], Any]


@dataclass(frozen=True)
class ValueType:
    """How to parse an option's value. `parse` takes the flag, and text or a Python object."""

    parse: Callable[[str, Any], Any]
    command_line_type: Any = str
    default: Callable[[], Any] = lambda: None  # It gives the value of an option that is left out.
    serialize: Conversion = lambda value: value  # It gives JSON that `parse` can read back.


@dataclass(frozen=True)
class Option:
    """One option: its flag, its help, and the type of its value."""

    panel: str  # Its heading in `--help`.
    usage: str  # The flag, then its value's placeholder or choices, as in `--pad left|right`.
    help: str
    kind: ValueType
    is_recorded: bool  # Whether a bundle stores it, to load its model again.

    @property
    def flag(self) -> str:
        return self.usage.split()[0].partition("/")[0]

    @property
    def keyword(self) -> str:
        """The option's name in the Python API."""
        return self.flag.removeprefix("--").replace("-", "_")

    def parameter(self, annotation: object = Parameter.empty) -> Parameter:
        """Describe the option as a keyword parameter. Passing None means that it is not given."""
        default = self.kind.default() if self.kind.command_line_type is bool else None
        return Parameter(
            self.keyword, Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )

    def parse(self, value: object) -> Any:
        # Choices are written in lower case, and placeholders in upper case.
        choices = self.usage.partition(" ")[2].split("|")
        if choices[0].islower() and value not in choices:
            raise UsageError(f"{self.flag} takes {' or '.join(choices)}, not {value!r:.200}")
        return self.kind.parse(self.flag, value)


TEXT = ValueType(lambda _flag, value: value)


def option(usage: str, help: str, kind: ValueType = TEXT, *, recorded: bool = False) -> Any:
    """Declare a dataclass field that users set with this flag, or with the matching keyword."""
    return field(default_factory=kind.default, metadata={"option": (usage, help, kind, recorded)})


def options_of(*records: Any) -> list[Option]:
    """List the options that these dataclasses declare."""
    return [declared for record in records for declared in _by_field(record).values()]


def parse_fields(record: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the given options that belong to the dataclass `record`, keyed by field name."""
    return {
        name: declared.parse(given[declared.keyword])
        for name, declared in _by_field(record).items()
        if given.get(declared.keyword) is not None
    }


def serialize_fields(options: Any) -> dict[str, Any]:
    """Return the recorded options as JSON values, under the keywords that `parse_fields` takes."""
    return {
        declared.keyword: declared.kind.serialize(getattr(options, name))
        for name, declared in _by_field(options).items()
        if declared.is_recorded
    }


def reject_if_set(record: Any, parsed: Mapping[str, Any], reason: str) -> None:
    """Raise if any option of `record` is set. `reason` names the option that they all need."""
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
    return {f.name: Option(record.PANEL, *f.metadata["option"]) for f in declared}

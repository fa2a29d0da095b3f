"""Terminal output, with Rich. Reports go to stdout, and progress and errors go to stderr."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from glowbridge.core.errors import GlowbridgeError, InputError, UsageError
from glowbridge.core.exhaustion import is_out_of_memory, out_of_memory_message
from glowbridge.core.progress import Progress, silent

_PIPED_WIDTH = 100_000  # Output to a file or a pipe is never wrapped.


@contextmanager
def progress_and_errors(as_json: bool) -> Iterator[Progress]:
    """Yield a progress callback, and turn a user error into a message and an exit status."""
    with reporting_errors(as_json), redirect_stdout(sys.stderr), _progress() as progress:
        yield progress


@contextmanager
def reporting_errors(as_json: bool = False) -> Iterator[None]:
    """Print a user error without a traceback. Exit with 2 for a usage error, otherwise with 1."""
    try:
        yield
    except Exception as error:
        # A file of arrays that claims a huge size is bad input, even though allocating it fails.
        if is_out_of_memory(error) and not isinstance(error, InputError | UsageError):
            message = out_of_memory_message()
        elif isinstance(error, GlowbridgeError | OSError):
            message = str(error)
        else:
            raise
        print_error(message)
        if as_json:
            print_json({"error": message})
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


def print_line(text: str, style: str = "") -> None:
    _console().print(_plain(text, style), soft_wrap=True)


def print_error(message: str) -> None:
    line = Text.assemble(("error: ", "bold red"), _plain(message))
    _console(stderr=True).print(line, soft_wrap=True)


def print_warning(message: str) -> None:
    _console(stderr=True).print(_plain(f"warning: {message}", "yellow"), soft_wrap=True)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    """Print a table whose last `numbers` columns are aligned to the right."""
    words = len(headings) - numbers
    columns = [
        Column(heading, justify="left" if index < words else "right", overflow="fold")
        for index, heading in enumerate(headings)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(_plain, row))
    console = _console()
    console.print(table)
    console.print()


@contextmanager
def _progress() -> Iterator[Progress]:
    """Show a spinner on a terminal, which erases it afterwards. A file or a pipe gets nothing."""
    if not sys.stderr.isatty():
        yield silent
        return
    with _console(stderr=True).status("") as status:
        yield lambda message: status.update(_plain(message))


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _PIPED_WIDTH, highlight=False)


def _plain(text: str, style: str = "") -> Text:
    """Escape text, so that a user's names are never read as markup or as terminal control codes."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style)

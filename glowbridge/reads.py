"""Records which files a job reads, so that none is overwritten and build tools can watch them.

Python reports every file that it opens to audit hooks, whichever library or format asks for it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any


@dataclass
class Reads:
    opened: dict[str, Path] = field(default_factory=dict)  # as it was spelt, and in full
    given: list[Path] = field(default_factory=list)  # the model, if it is a file or a folder
    executed: list[CodeType] = field(default_factory=list)  # the modules that were imported

    def add(self, path: str | os.PathLike[str]) -> None:
        self.opened[os.fspath(path)] = Path(path).absolute()

    @property
    def files(self) -> set[Path]:
        """Those that still exist, which leaves out temporary files."""
        return {path for path in self.opened.values() if os.path.isfile(path)}  # noqa: PTH113

    @property
    def folders(self) -> set[Path]:
        return {path for path in self.given if path.is_dir()}

    @property
    def folder_contents(self) -> set[Path]:
        """The files of a model's folder, whose weights native code reads unseen by Python."""
        paths = (path for folder in self.folders for path in folder.iterdir())
        return {path for path in paths if path.is_file() and not path.name.startswith(".")}


_current: ContextVar[Reads | None] = ContextVar("reads", default=None)


@contextmanager
def recording_reads(model: object) -> Iterator[Reads]:
    """Record what this thread reads. `model` is recorded too, if it is a path."""
    _install_hook()
    reads = Reads()
    if isinstance(model, str | os.PathLike):
        reads.add(Path(model))
        reads.given.append(Path(model).absolute())
    token = _current.set(reads)
    try:
        yield reads
    finally:
        _current.reset(token)


def without_folders(text: str) -> str:
    """`text` with each path that the current job has read cut down to its last name."""
    reads = _current.get() or Reads()
    spellings = {*reads.opened, *map(str, reads.opened.values())}
    found = [spelling for spelling in spellings if os.sep in spelling and spelling in text]
    for spelling in sorted(found, key=len, reverse=True):
        text = text.replace(spelling, Path(spelling).name or spelling)
    return text


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # Python has no way to remove one.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec") or (reads := _current.get()) is None:
        return
    if event == "exec":
        reads.executed.append(arguments[0])
        return
    path, _, flags = arguments
    if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_TRUNC):
        with suppress(OSError):  # An exception here would fail the caller's `open`.
            reads.add(os.fsdecode(path))

"""Records which files a command reads, so that it overwrites none and `--depfile` can list them."""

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
    """The files and modules that were read inside `recording_reads`."""

    model: Path | None  # The model's file or folder, or None for a model in memory.
    every_file: bool
    opened: dict[str, Path] = field(default_factory=dict)  # From each path to its absolute form.
    listed: set[Path] = field(default_factory=set)  # Folders of which every file is an input.
    executed: list[CodeType] = field(default_factory=list)  # The code of each imported module.

    @property
    def files(self) -> set[Path]:
        """The opened files that still exist, which leaves out temporary files."""
        return {path for path in self.opened.values() if os.path.isfile(path)}  # noqa: PTH113

    @property
    def folders(self) -> set[Path]:
        if self.model and self.model.is_dir():
            return {self.model.absolute(), *self.listed}
        return self.listed

    @property
    def folder_contents(self) -> set[Path]:
        """The files in those folders. Native code may read these without Python seeing it."""
        paths = (path for folder in self.folders for path in folder.iterdir())
        return {path for path in paths if path.is_file() and not path.name.startswith(".")}


_current: ContextVar[Reads | None] = ContextVar("reads", default=None)


@contextmanager
def recording_reads(model: object, *, every_file: bool) -> Iterator[Reads]:
    """Record the model's path, and the files that this thread gives to `note_read`.

    With `every_file`, record all that Python opens as well, whichever library asks for it. That
    takes an audit hook, which slows the process for good. So only the command line asks for it.
    """
    if every_file:
        _install_hook()
    reads = Reads(Path(model) if isinstance(model, str | os.PathLike) else None, every_file)
    token = _current.set(reads)
    try:
        if reads.model and os.path.lexists(reads.model):  # A hub id is no path.
            note_read(reads.model)
        yield reads
    finally:
        _current.reset(token)


def note_read(path: str | os.PathLike[str]) -> None:
    """Record a read. Call it for any input that a bundle's file of the same name could replace."""
    if reads := _current.get():
        reads.opened[os.fspath(path)] = Path(path).absolute()


def note_folder(folder: Path) -> None:
    """Record a folder in which a new file would change the result."""
    if reads := _current.get():
        reads.listed.add(folder.absolute())


def without_folders(text: str) -> str:
    """Shorten each path in `text` to its file name, so that a bundle leaks no local folders.

    This applies to the paths that the command has read, and to the files beside them.
    """
    opened = reads.opened if (reads := _current.get()) else {}
    paths = {*map(Path, opened), *opened.values()}
    # Layers are named like paths, so only the names that a folder really holds are shortened.
    for folder in {*paths, *(path.parent for path in paths)}:
        if folder.name and f"{folder}{os.sep}" in text:
            with suppress(OSError):
                paths.update(folder.iterdir())
    found = [path for path in paths if len(path.parts) > 1 and str(path) in text]
    for path in sorted(found, key=lambda path: len(str(path)), reverse=True):
        text = text.replace(str(path), path.name)
    return text


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec") or not (reads := _current.get()) or not reads.every_file:
        return
    if event == "exec":
        reads.executed.append(arguments[0])
        return
    path, _, flags = arguments
    if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_TRUNC):
        with suppress(OSError):  # An exception here would fail the caller's `open`.
            note_read(os.fsdecode(path))

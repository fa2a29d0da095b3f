"""Makes the temporary folders in which tools run and trial bundles are built."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def scratch_folder(files: Mapping[str, bytes] | None = None) -> Iterator[Path]:
    """Yields a new folder that holds `files`, and deletes it afterwards."""
    with TemporaryDirectory(prefix="glowbridge-") as folder:
        for name, contents in (files or {}).items():
            Path(folder, name).write_bytes(contents)
        yield Path(folder)

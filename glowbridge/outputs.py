"""The places that a user tells a command to write to."""

import os
from pathlib import Path

from glowbridge.errors import BundleError, UsageError


def check_folder(folder: Path) -> None:
    """Raise unless `folder` can be made or written into: before the long work, not after it."""
    absolute = folder.absolute()
    nearest = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise BundleError(f"can't write into {folder}: {nearest} is not a folder; choose another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BundleError(f"can't write into {folder}: {nearest} is read-only; choose another")


def check_file(path: Path, made_from: Path) -> None:
    """Raise unless `path` can be written without losing anything but an earlier result."""
    check_folder(path.parent)
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a folder or a device; give -o the name of a file")
    if path.exists() and made_from.exists() and path.samefile(made_from):
        raise UsageError(f"-o {path} would overwrite the file that it is made from; choose another")

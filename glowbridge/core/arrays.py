"""Type aliases for named NumPy arrays, and reading and writing them as `.npz` files."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.lib.format import read_array, write_array
from numpy.typing import NDArray

from glowbridge.core.errors import InputError

Array = NDArray[Any]
Arrays = Mapping[str, Array]

_SUFFIX = ".npy"
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, MemoryError)


def read_arrays(path: Path) -> dict[str, Array]:
    """Read a `.npz` file without unpickling anything."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                member.removesuffix(_SUFFIX): read_array(archive.open(member), allow_pickle=False)
                for member in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}") from error
    except _BAD_ARCHIVE as error:
        raise InputError(
            f"{path} is not a .npz file of numeric arrays ({error}); "
            "write it with numpy.savez(FILE, NAME=array)"
        ) from error


def as_npz(arrays: Arrays) -> bytes:
    # `numpy.savez` takes names as keywords, so it can't save a tensor called `file`.
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, array in arrays.items():
            with archive.open(name + _SUFFIX, "w", force_zip64=True) as member:
                write_array(member, array, allow_pickle=False)
    return contents.getvalue()

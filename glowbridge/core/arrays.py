"""Type aliases for named NumPy arrays, and reading and writing the files that hold them."""

import io
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, read_array, write_array
from numpy.typing import NDArray

from glowbridge.core.errors import InputError
from glowbridge.core.reads import note_folder
from glowbridge.core.strings import listing

Array = NDArray[Any]
Arrays = Mapping[str, Array]

UNNAMED = ""  # The key of an array or a shape that was given without an input's name.

_SUFFIX = ".npy"
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, MemoryError)


class FolderArrays(dict[str, Array]):
    """The arrays in a folder, by file name. Each file holds a sample, or else one of the inputs."""


def read_arrays(path: Path) -> dict[str, Array]:
    """Read a `.npz` file, a `.npy` file or a folder of `.npy` files, without unpickling."""
    try:
        if path.is_dir():
            return _read_folder(path)
        with path.open("rb") as file:
            if file.peek(len(MAGIC_PREFIX)).startswith(MAGIC_PREFIX):
                return {UNNAMED: read_array(file, allow_pickle=False)}
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(_SUFFIX): read_array(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                }
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}") from error
    except _BAD_ARCHIVE as error:
        raise InputError(
            f"{path} is not a .npz or .npy file of numeric arrays ({error}); "
            "write it with numpy.savez(FILE, NAME=array)"
        ) from error


def array_files(folder: Path) -> list[Path]:
    """List a folder's `.npy` files, with `2.npy` before `10.npy`. Hidden files don't count."""

    def order(path: Path) -> list[str | int]:
        parts = re.split("([0-9]+)", path.stem)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return sorted((x for x in paths if x.suffix.lower() == _SUFFIX and x.name[0] != "."), key=order)


def _read_folder(folder: Path) -> FolderArrays:
    note_folder(folder)
    found = FolderArrays()
    for path in array_files(folder):
        arrays = read_arrays(path)
        if list(arrays) != [UNNAMED]:
            raise InputError(f"{path} is not a .npy file; write it with numpy.save(FILE, array)")
        found[path.name] = arrays[UNNAMED]
    if not found:
        raise InputError(f"{folder} holds no .npy files; save each sample with numpy.save")
    return found


def match_inputs(
    given: Mapping[str, Any], needed: Sequence[str], optional: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Put the user's arrays under the names of a model's inputs. One input takes any one name.

    For a folder of samples, the result has an entry for each file. Otherwise its only key is "".
    """
    known = {*needed, *optional}
    if isinstance(given, FolderArrays):
        by_stem = {Path(file).stem: array for file, array in given.items()}
        if len(needed) == 1 and not by_stem.keys() <= known:
            return {file: {needed[0]: array} for file, array in given.items()}
        return {"": by_stem}
    unknown = [name for name in given if name not in known]
    if len(needed) == len(unknown) == 1 and needed[0] not in given:
        return {"": {name if name in known else needed[0]: x for name, x in given.items()}}
    if UNNAMED in given:
        raise InputError(
            f"the array has no name, and the model takes {listing(map(repr, needed)) or 'none'}; "
            "name an array for each input, as numpy.savez(FILE, NAME=array) does"
        )
    return {"": dict(given)}


def in_precision_of(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Round floats to `dtype` if that is a float type too, since NumPy's default is float64."""
    if not array.dtype.kind == dtype.kind == "f":
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(dtype, copy=False)
    if rounded is not array and (lost := np.isinf(rounded) != np.isinf(array)).any():
        raise InputError(f"{name!r} holds {array[lost][0]}, which is too large for {dtype}")
    return rounded


def lacks_only_ones(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `given` is `shape`, less any of its axes of length 1, such as a batch axis."""
    for size in shape:
        if given[:1] == (size,):
            given = given[1:]
        elif size != 1:
            return False
    return not given


def stacked(calls: Sequence[Arrays], varying: Collection[str] = ()) -> Arrays:
    """Join the results of several calls along a new first axis. One call's stay as they are.

    The `varying` ones have a shape of their own in each call, so they become NAME/0, NAME/1, ...
    """
    first, *others = calls
    if not others:
        return first
    joined = {name: np.stack([x[name] for x in calls]) for name in first if name not in varying}
    return joined | {f"{name}/{at}": x[name] for name in varying for at, x in enumerate(calls)}


def as_npz(arrays: Arrays) -> bytes:
    # `numpy.savez` takes names as keywords, so it can't save a tensor called `file`.
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, array in arrays.items():
            with archive.open(name + _SUFFIX, "w", force_zip64=True) as member:
                write_array(member, array, allow_pickle=False)
    return contents.getvalue()

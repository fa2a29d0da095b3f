"""Opens a bundle's folder."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from glowbridge.bundle.folder import folder_of, read_file, read_manifest
from glowbridge.bundle.manifest import Manifest
from glowbridge.errors import BundleError
from glowbridge.runtime.bundle import Bundle
from glowbridge.runtime.host import HostRunner
from glowbridge.runtime.module import ModuleRunner
from glowbridge.targets import TARGETS, runs_here


def load(path: str | os.PathLike[str], *, pybind: bool = False) -> Bundle:
    """Open the bundle in a folder, or the one whose manifest `path` is.

    With `pybind`, build the bundle's own pybind11 module with CMake, and run through that.
    """
    manifest = read_manifest(Path(path))
    folder = folder_of(Path(path)).absolute()
    if manifest.target not in TARGETS or not runs_here(TARGETS[manifest.target]):
        raise BundleError(
            f"the bundle in {folder} is for {manifest.target}, which this machine can't run; "
            "compile the model again with --target host"
        )
    _check_against_header(folder, manifest)
    runner = ModuleRunner if pybind else HostRunner
    # The runner builds from copies in a new folder: nothing that later happens to the bundle's
    # reaches it, and dlopen can't answer with an earlier library of the same path.
    with TemporaryDirectory(prefix="glowbridge-") as scratch:
        return Bundle(folder, manifest, runner(folder, manifest, Path(scratch)))


def _check_against_header(folder: Path, manifest: Manifest) -> None:
    """No checksum covers the manifest, and a wrong size in it would let the code overrun."""
    header = read_file(folder, manifest, f"{manifest.name}.h").decode()
    defined = dict(re.findall(r"#define (\w+) (\d+)", header))
    prefix, memory = manifest.name.upper(), manifest.memory
    expected = {
        f"{prefix}_CONSTANT_MEM_SIZE": memory.constant,
        f"{prefix}_MUTABLE_MEM_SIZE": memory.mutable,
        f"{prefix}_ACTIVATIONS_MEM_SIZE": memory.activations,
        **{tensor.macro: tensor.offset for tensor in (*manifest.inputs, *manifest.outputs)},
    }
    for macro, value in expected.items():
        if defined.get(macro) != str(value):
            raise BundleError(
                f"{folder / manifest.name}.json has changed: it disagrees with the header on "
                f"{macro}; compile the model again"
            )

"""The two objects that every runner links: the shipped one, and its loader."""

from pathlib import Path

from glowbridge import toolchain
from glowbridge.bundle.folder import read_file
from glowbridge.bundle.manifest import Manifest
from glowbridge.targets import Target


def build_objects(folder: Path, manifest: Manifest, target: Target, scratch: Path) -> list[Path]:
    header, source, code = (scratch / f"{manifest.name}{end}" for end in (".h", ".cpp", ".o"))
    for copy in (header, source, code):
        copy.write_bytes(read_file(folder, manifest, copy.name))
    loader = source.with_suffix(".cpp.o")
    toolchain.compile_object(source, loader, target, ["-O1"])
    return [code, loader]


def loader_functions(manifest: Manifest) -> tuple[str, str, str]:
    """The symbols of run, step and reset."""
    return manifest.run_symbol, f"{manifest.name}_step", f"{manifest.name}_reset"

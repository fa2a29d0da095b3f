"""Makes the bundle's object from Glow's."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from glowbridge.backends.glow.header import Placeholder
from glowbridge.backends.glow.legalize import Legalized
from glowbridge.bundle.compiled import Status
from glowbridge.options import BuildOptions
from glowbridge.toolchain import compile_object, link_relocatable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def glow_entry_name(legal: Legalized, build: BuildOptions) -> str:
    """The bundle's own name, unless a wrapper takes it. No bundle's name has this prefix."""
    return f"glowbridge_{build.name}" if legal.index_checks or legal.wide_inputs else build.name


def finish_object(
    glow_object: Path,
    inner: str,
    wide_inputs: Sequence[Placeholder],
    status: Placeholder | None,
    build: BuildOptions,
) -> bytes:
    """Glow's object with an entry point that makes the checks, if the model needs any."""
    objects, folder = [glow_object], glow_object.parent
    if inner != build.name:
        source = _TEMPLATES.get_template("entry.cpp.j2").render(
            name=build.name,
            inner=inner,
            wide_inputs=wide_inputs,
            status=status,
            out_of_range=Status.INDEX_OUT_OF_RANGE.value,
        )
        (folder / "entry.cpp").write_text(source)
        objects.append(folder / "entry.o")
        compile_object(folder / "entry.cpp", objects[-1], build.target, ["-Os"])
    # Glow leaves private copies of kernels in groups that a linker shares between objects by
    # name, which would take them from the second bundle in a program. Linking dissolves those.
    link_relocatable(objects, folder / "linked.o")
    return (folder / "linked.o").read_bytes()

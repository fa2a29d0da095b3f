"""Makes the bundle's object from Glow's."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from glowbridge.backends.glow.header import Placeholder
from glowbridge.backends.glow.legalization import Legalized
from glowbridge.bundle.compiled import Status
from glowbridge.bundle.state import StateLayout
from glowbridge.graph.network import Network
from glowbridge.options import BuildOptions
from glowbridge.targets.symbols import versioned, with_visibility
from glowbridge.targets.toolchain import compile_object, link_relocatable

_TEMPLATE = Path(__file__).with_name("entry.cpp.j2")


def glow_entry_name(legal: Legalized, network: Network, build: BuildOptions) -> str:
    """The bundle's own name, unless a wrapper takes it. No bundle's name has this prefix."""
    has_reset_values = any(state.reset.tobytes().strip(b"\0") for state in network.states)
    is_wrapped = legal.has_status or legal.wide_inputs or has_reset_values
    return f"glowbridge_{build.name}" if is_wrapped else build.name


def finish_object(
    glow_object: Path,
    inner: str,
    wide_inputs: Sequence[Placeholder],
    status: Placeholder | None,
    state: StateLayout | None,
    build: BuildOptions,
) -> bytes:
    """Glow's object with an entry point that makes the checks, if the model needs any."""
    objects, folder = [glow_object], glow_object.parent
    if inner != build.name:
        text = _TEMPLATE.read_text()
        source = jinja2.Template(text, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
            name=build.name,
            inner=inner,
            wide_inputs=wide_inputs,
            status=status,
            state=state if state and state.is_checked_by_object(build.interface) else None,
            out_of_range=Status.INDEX_OUT_OF_RANGE.value,
        )
        (folder / "entry.cpp").write_text(source)
        objects.append(folder / "entry.o")
        compile_object(folder / "entry.cpp", objects[-1], build.target, ["-Os"])
    # Glow leaves private copies of kernels in groups that a linker shares between objects by
    # name, which would take them from the second bundle in a program. Linking dissolves those.
    link_relocatable(objects, folder / "linked.o", {versioned(build.name): build.name})
    return with_visibility((folder / "linked.o").read_bytes(), hidden=True)

"""Records a model's further entry points in its ONNX metadata, since ONNX has only one.

An entry point computes some of the outputs. Where they depend on another entry point's outputs, it
reads those as that one left them. The marks are on the outputs, so cutting a model keeps them.
"""

import re
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from glowbridge.core.errors import ModelError

# Each entry point's name, with the names of the outputs that it computes.
EntryPoints = Mapping[str, Sequence[str]]

_ENTRY_POINT = "glowbridge.entry_point"
# The name ends C functions, among which NAME_step_n and NAME_run_text are taken.
_NAME = re.compile(r"(?!(n|text)$)[a-z]+")


def mark_entry_points(model: onnx.ModelProto, entry_points: EntryPoints) -> None:
    """Writes each entry point's name into the metadata of its outputs."""
    owners = {output: name for name, outputs in entry_points.items() for output in outputs}
    for value in model.graph.output:
        if value.name in owners:
            marks = {mark.key: mark.value for mark in value.metadata_props}
            onnx.helper.set_metadata_props(value, marks | {_ENTRY_POINT: owners[value.name]})


def marked_entry_points(graph: ir.Graph) -> dict[str, list[str]]:
    """Returns the entry points that the graph's outputs are marked with."""
    found: dict[str, list[str]] = {}
    for value in graph.outputs:
        if (name := value.metadata_props.get(_ENTRY_POINT)) is None:
            continue
        if not _NAME.fullmatch(name):
            raise ModelError(
                f"output {value.name!r} is marked with the entry point {name!r}. "
                "Name it with lower-case letters alone, and not 'n' or 'text'"
            )
        found.setdefault(name, []).append(str(value.name))
    return found

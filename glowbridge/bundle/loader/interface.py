"""Adds the optional parts of Glow's C interface, which `glowbridge model-compiler` can ask for.

They are the run-time symbol table of `-bundle-api=dynamic`, and the entry point of
`-onnx-export-rnn-states`, which updates the state in place.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glowbridge.bundle.loader.sources import render_templates
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.core.errors import BlockedError, Blocker, UsageError
from glowbridge.core.scratch import scratch_folder
from glowbridge.graph.network import Network, describe_layer
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.options import BuildOptions
from glowbridge.targets.identifiers import glow_identifier
from glowbridge.targets.toolchain import compile_object, link_relocatable

_TEMPLATES = Path(__file__).parent / "templates" / "interface"


def interface_context(network: Network, manifest: Manifest, build: BuildOptions) -> dict[str, Any]:
    """Return the template variables that describe these optional parts."""
    states = _exported_states(network, manifest) if build.interface.carries_state else {}
    return {"interface": build.interface, "exported_states": states}


def _exported_states(network: Network, manifest: Manifest) -> dict[str, Tensor]:
    """Map the names that `-onnx-export-rnn-states` gives to recurrent states to their tensors."""
    carried = {state.input for state in manifest.states}
    tensors = {tensor.name: tensor for tensor in manifest.inputs if tensor.name in carried}
    names, blockers = {}, []
    for node in network.model.graph:
        if node.op_type not in RECURRENT_OPERATORS:
            continue
        layer = Recurrence.of(node)
        starts = {"h": layer.initial_h} | ({"c": layer.initial_c} if layer.kind == "LSTM" else {})
        # We name an unnamed layer after its output, and Glow puts the operator before that name.
        stem = f"{node.op_type}_{node.name}" if node.name == node.outputs[0].name else node.name
        found = {part: tensors.get(str(start and start.name)) for part, start in starts.items()}
        names.update({glow_identifier(f"{stem}.Y_{p}"): t for p, t in found.items() if t})
        if not all(found.values()):
            cause = "-onnx-export-rnn-states needs a forward layer whose state is its own"
            remedy = (
                f"Leave the flag out; {manifest.name}_step carries the state that a model passes"
            )
            blockers.append(Blocker(describe_layer(node), cause, remedy))
    if blockers:
        raise BlockedError(blockers)
    return names


def with_interface(
    object_code: bytes, header: bytes, context: Mapping[str, Any], build: BuildOptions
) -> bytes:
    """Link the additions into the object, since firmware written for Glow links nothing else."""
    if not (build.interface.dynamic or build.interface.carries_state):
        return object_code
    if build.target.object_format != "ELF":
        raise UsageError("-bundle-api=dynamic and -onnx-export-rnn-states need an ELF target")
    files = {"model.o": object_code, f"{build.name}.h": header}
    with scratch_folder(files | render_templates(_TEMPLATES, context)) as folder:
        model, extra, linked = (folder / f"{stem}.o" for stem in ("model", "extra", "linked"))
        compile_object(folder / "interface.cpp", extra, build.target, ["-Os"])
        link_relocatable([model, extra], linked)
        return linked.read_bytes()

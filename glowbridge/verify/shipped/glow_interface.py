"""Checks the interface that the Glow-compatible command line adds to a bundle.

That is an entry point that carries the state, macros that name the state as Glow does, and a symbol
table of the tensors. A copy of the bundle whose `run` goes through these must give the same results
as the bundle itself.
"""

import re
from collections.abc import Iterator

import numpy as np

from glowbridge import runtime
from glowbridge.bundle.folder import read_file
from glowbridge.bundle.manifest import Manifest
from glowbridge.core.errors import BundleError, InputError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.runtime.runner import FaultError
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.shipped.wrapper import load_wrapped

_ENTRY_POINT = re.compile(
    r"^int (\w+)\(uint8_t \*\w+, uint8_t \*\w+, uint8_t \*\w+\)", re.MULTILINE
)
_EXPORTED_STATE = re.compile(r"^#define (\w+_Y_([hc])) ([A-Za-z_]\w*)$", re.MULTILINE)
_STEPS = 3
_TABLE_LOOKUP = """
static bool glowbridge_lists(const char *name, uint64_t offset, uint64_t size) {{
  for (uint64_t index = 0; index < {config}.numSymbols; ++index) {{
    const SymbolTableEntry &entry = {config}.symbolTable[index];
    int at = 0;
    while (name[at] && name[at] == entry.name[at]) ++at;
    if (name[at] == entry.name[at]) return entry.offset == offset && entry.size == size;
  }}
  return false;
}}
"""


def glow_interface_difference(
    bundle: runtime.Bundle, loaded: LoadedModel, seconds: float
) -> str | None:
    """Describe the first fault in that interface, if any. `seconds` limits an emulated call."""
    manifest, name = bundle.manifest, bundle.manifest.name
    header = read_file(bundle.path, manifest, f"{name}.h").decode()
    further = {
        f"{name}_{v}_{entry.name}" for entry in manifest.entry_points for v in ("run", "step")
    }
    carrying = {*_ENTRY_POINT.findall(header)} - {manifest.run_symbol, f"{name}_step", *further}
    has_table = f"extern BundleConfig {name}_config" in header
    if not carrying and not has_table:
        return None
    exported = {macro: (part, target) for macro, part, target in _EXPORTED_STATE.findall(header)}
    if wrong := next(_misnamed_states(manifest, loaded, exported), None):
        return f"the macro {wrong} is not the offset of that part of a recurrent layer's state"

    entry = min(carrying, default=manifest.run_symbol)
    aliases = {macro: target for macro, (_, target) in exported.items()}
    is_table_right = " && ".join(_table_conditions(manifest, aliases)) if has_table else "true"
    body = f"  return ({is_table_right}) ? ::{entry}(constants, tensors, activations) : -1;"
    lookup = _TABLE_LOOKUP.format(config=f"{name}_config") if has_table else ""
    through_glow, steps = load_wrapped(bundle, body, seconds, lookup), 0
    bundle.reset()
    for sample in Sampler(loaded).samples(PATTERN_COUNT):
        try:
            expected = bundle.step(sample.arrays) if carrying else bundle.run(sample.arrays)
        except InputError:
            continue
        try:
            actual = through_glow.run(sample.arrays)
        except FaultError:
            raise
        except BundleError:
            return f"{name}_config does not describe the regions and the tensors as they are"
        steps += 1
        for output, array in expected.items():
            if not np.array_equal(actual[output], array, equal_nan=True):
                return f"call {steps} of {entry} gives another {output!r} than the verified step"
        if steps == (_STEPS if carrying else 1):
            break
    return None


def _misnamed_states(
    manifest: Manifest, loaded: LoadedModel, exported: dict[str, tuple[str, str]]
) -> Iterator[str]:
    """Yield each Glow-style macro that does not refer to the state tensor that its name says."""
    macros = {tensor.name: tensor.macro for tensor in manifest.inputs}
    layers = [n for n in loaded.network.model.graph if n.op_type in RECURRENT_OPERATORS]
    unnamed = [
        (part, macros.get(str(start.name)))
        for layer in map(Recurrence.of, layers)
        for part, start in (("h", layer.initial_h), ("c", layer.initial_c))
        if start is not None
    ]
    # The header lists them in the order of the layers.
    for (macro, meaning), expected in zip(exported.items(), unnamed, strict=False):
        if meaning != expected:
            yield macro


def _table_conditions(manifest: Manifest, aliases: dict[str, str]) -> Iterator[str]:
    """Yield C++ conditions that all hold if the symbol table agrees with the manifest."""
    config, memory = f"{manifest.name}_config", manifest.memory
    yield f"{config}.constantWeightVarsMemSize == {memory.constant}u"
    yield f"{config}.mutableWeightVarsMemSize == {memory.mutable}u"
    yield f"{config}.activationsMemSize == {memory.activations}u"
    yield f"{config}.alignment == {memory.alignment}u"
    tensors = {tensor.macro: tensor for tensor in (*manifest.inputs, *manifest.outputs)}
    for macro, tensor in (tensors | {k: tensors[v] for k, v in aliases.items()}).items():
        symbol, size = macro[len(manifest.name) + 1 :], int(np.prod(tensor.shape))
        yield f'glowbridge_lists("{symbol}", {tensor.offset}u, {size}u)'

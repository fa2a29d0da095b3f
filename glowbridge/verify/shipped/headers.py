"""Builds a program on NAME.hpp and the linked weights, and compares what it sees with the manifest.

The program is for this machine, with stubs for the model's functions, so it suits every target.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from glowbridge.bundle.compiled import ALIGNMENT
from glowbridge.bundle.folder import read_file
from glowbridge.bundle.loader.sources import render_templates
from glowbridge.bundle.loader.spelling import scaling_macro_names
from glowbridge.bundle.manifest import ELEMENT_TYPES, Manifest
from glowbridge.core import _native
from glowbridge.core.errors import ToolError
from glowbridge.runtime.foreign import target_of
from glowbridge.runtime.regions import Region, guarded_size
from glowbridge.targets import resolve_target, toolchain

# Larger weights are linked by the same lines, and would only take long to assemble.
_MOST_LINKED = 16 << 20
_PROGRAM = "glowbridge_read_facts"


@dataclass(frozen=True)
class _Fact:
    what: str
    expression: str  # in C++, within headers.cpp.j2
    expected: float


def headers_difference(folder: Path, manifest: Manifest) -> str | None:
    name, target = manifest.name, target_of(manifest)
    is_small = manifest.memory.constant <= _MOST_LINKED
    is_linked = is_small and target is not None and target.object_format == "ELF"
    facts = [*_tensor_facts(manifest), *_other_facts(manifest, is_small, is_linked)]
    with TemporaryDirectory(prefix="glowbridge-") as scratch:
        for file in manifest.checksums:
            is_weights = file.startswith(f"{name}.weights") and not file.endswith(".txt")
            if file.endswith((".h", ".hpp")) or (is_weights and is_linked):
                Path(scratch, file).write_bytes(read_file(folder, manifest, file))
        weights = read_file(folder, manifest, f"{name}.weights.bin") if is_small else b""
        try:
            found = _read_facts(Path(scratch), manifest, facts, weights, is_linked)
        except ToolError as error:
            return f"a program that uses {name}.hpp does not build: {error}"
    for fact, value in zip(facts, found, strict=True):
        if value != fact.expected:
            return f"in a C++ program, {fact.what} is {value:.9g} and not {fact.expected:.9g}"
    return None


def _tensor_facts(manifest: Manifest) -> Iterator[_Fact]:
    tensors = (*manifest.inputs, *manifest.outputs)
    macros = scaling_macro_names(manifest.name, [tensor.name for tensor in tensors])
    for tensor, (scale, zero_point) in zip(tensors, macros, strict=True):
        view, of = f"model.{tensor.accessor}()", f"of {tensor.name!r}"
        yield _Fact(f"the macro {tensor.macro}", tensor.macro, tensor.offset)
        yield _Fact(f"the offset {of}", f"(const uint8_t *){view}.data() - tensors", tensor.offset)
        is_right = f"glowbridge_holds<{ELEMENT_TYPES[tensor.dtype]}>({view}.data())"
        yield _Fact(f"whether the type {of} is {tensor.dtype}", is_right, True)
        yield _Fact(f"the rank {of}", f"{view}.rank()", len(tensor.shape))
        for axis, size in enumerate(tensor.shape):
            yield _Fact(f"axis {axis} {of}", f"{view}.dim({axis})", size)
        if tensor.scale:
            for expression in (scale, f"{view}.scale()"):
                yield _Fact(f"the scale {of}", expression, float(np.float32(tensor.scale)))
            for expression in (zero_point, f"{view}.zero_point()"):
                yield _Fact(f"the zero point {of}", expression, tensor.zero_point or 0)


def _other_facts(manifest: Manifest, is_small: bool, is_linked: bool) -> Iterator[_Fact]:
    prefix, memory = manifest.name.upper(), manifest.memory
    yield _Fact("the regions' alignment", f"{prefix}_MEM_ALIGN", memory.alignment)
    yield _Fact("the size of the mutable region", "sizeof(Storage::mutable_region)", memory.mutable)
    yield _Fact("the size of the activations", "sizeof(Storage::activations)", memory.activations)
    calls = ["run()", "step()", "reset()", *(["step(1)"] if manifest.steps else [])]
    for number, call in enumerate(calls, 1):
        reached = f"(glowbridge_called = 0, model.{call}, glowbridge_called == {number})"
        yield _Fact(f"whether {call} calls its own C function", reached, True)
    if is_small:
        accepts = f"Model::check_weights(weights, {memory.constant})"
        yield _Fact("whether check_weights accepts the weights", accepts, True)
    if is_linked:
        differs = f"__builtin_memcmp({manifest.name}_linked_weights, weights, {memory.constant})"
        yield _Fact("whether the linked weights are the verified ones", f"!{differs}", True)


def _read_facts(
    scratch: Path, manifest: Manifest, facts: list[_Fact], weights: bytes, is_linked: bool
) -> list[float]:
    name = manifest.name
    context = {
        **dict(manifest),
        "run_symbol": manifest.run_symbol,
        "checks_state": f"{name}_check_state(" in (scratch / f"{name}.h").read_text("utf-8"),
        "program": _PROGRAM,
        "facts": facts,
        "is_linked": is_linked,
    }
    source, code, library = (scratch / f"glowbridge-facts.{end}" for end in ("cpp", "o", "so"))
    source.write_bytes(render_templates(Path(__file__).parent, context)["headers.cpp"])
    toolchain.compile_object(source, code, resolve_target("host"), ["-O0"])
    toolchain.link_shared([code], library)

    size = len(weights) or ALIGNMENT
    constants = Region.within("weights", np.empty(guarded_size(size), np.uint8), size).contents
    constants[: len(weights)] = np.frombuffer(weights, np.uint8)
    found = np.zeros(len(facts))
    regions = constants, np.zeros(manifest.memory.mutable, np.uint8), found.view(np.uint8)
    try:
        _native.Library(os.fsencode(library), (_PROGRAM,) * 3, *regions).run()
    except RuntimeError as error:
        raise ToolError(str(error)) from error
    return [*map(float, found)]

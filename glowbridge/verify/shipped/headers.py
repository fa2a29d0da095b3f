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
from glowbridge.runtime.regions import Region, guarded_size
from glowbridge.runtime.unsupported import target_of
from glowbridge.targets import resolve_target, toolchain

# Larger weights are linked by the same lines, and would only take long to assemble.
_MOST_LINKED = 16 << 20
_PROGRAM = "glowbridge_read_facts"


@dataclass(frozen=True)
class _Expectation:
    what: str
    expression: str  # in C++, within headers.cpp.j2
    expected: float


def headers_difference(folder: Path, manifest: Manifest) -> str | None:
    name, target = manifest.name, target_of(manifest)
    is_small = manifest.memory.constant <= _MOST_LINKED
    is_linked = is_small and target is not None and target.object_format == "ELF"
    expectations = [
        *_tensor_expectations(manifest),
        *_other_expectations(manifest, is_small, is_linked),
    ]
    with TemporaryDirectory(prefix="glowbridge-") as scratch:
        for file in manifest.checksums:
            is_weights = file.startswith(f"{name}.weights") and not file.endswith(".txt")
            if file.endswith((".h", ".hpp")) or (is_weights and is_linked):
                Path(scratch, file).write_bytes(read_file(folder, manifest, file))
        weights = read_file(folder, manifest, f"{name}.weights.bin") if is_small else b""
        try:
            found = _evaluate(Path(scratch), manifest, expectations, weights, is_linked)
        except ToolError as error:
            return f"a program that uses {name}.hpp does not build: {error}"
    for check, value in zip(expectations, found, strict=True):
        if value != check.expected:
            return f"in a C++ program, {check.what} is {value:.9g} and not {check.expected:.9g}"
    return None


def _tensor_expectations(manifest: Manifest) -> Iterator[_Expectation]:
    tensors = (*manifest.inputs, *manifest.outputs)
    macros = scaling_macro_names(manifest.name, [tensor.name for tensor in tensors])
    for tensor, (scale, zero_point) in zip(tensors, macros, strict=True):
        view, of = f"model.{tensor.accessor}()", f"of {tensor.name!r}"
        yield _Expectation(f"the macro {tensor.macro}", tensor.macro, tensor.offset)
        yield _Expectation(
            f"the offset {of}", f"(const uint8_t *){view}.data() - tensors", tensor.offset
        )
        is_right = f"glowbridge_holds<{ELEMENT_TYPES[tensor.dtype]}>({view}.data())"
        yield _Expectation(f"whether the type {of} is {tensor.dtype}", is_right, True)
        yield _Expectation(f"the rank {of}", f"{view}.rank()", len(tensor.shape))
        for axis, size in enumerate(tensor.shape):
            yield _Expectation(f"axis {axis} {of}", f"{view}.dim({axis})", size)
        if tensor.scale:
            for expression in (scale, f"{view}.scale()"):
                yield _Expectation(f"the scale {of}", expression, float(np.float32(tensor.scale)))
            for expression in (zero_point, f"{view}.zero_point()"):
                yield _Expectation(f"the zero point {of}", expression, tensor.zero_point or 0)


def _other_expectations(
    manifest: Manifest, is_small: bool, is_linked: bool
) -> Iterator[_Expectation]:
    prefix, memory = manifest.name.upper(), manifest.memory
    yield _Expectation("the regions' alignment", f"{prefix}_MEM_ALIGN", memory.alignment)
    yield _Expectation(
        "the size of the mutable region", "sizeof(Storage::mutable_region)", memory.mutable
    )
    yield _Expectation(
        "the size of the activations", "sizeof(Storage::activations)", memory.activations
    )
    calls = ["run()", "step()", "reset()", *(["step(1)"] if manifest.steps else [])]
    for number, call in enumerate(calls, 1):
        reached = f"(glowbridge_called = 0, model.{call}, glowbridge_called == {number})"
        yield _Expectation(f"whether {call} calls its own C function", reached, True)
    if is_small:
        accepts = f"Model::check_weights(weights, {memory.constant})"
        yield _Expectation("whether check_weights accepts the weights", accepts, True)
    if is_linked:
        differs = f"__builtin_memcmp({manifest.name}_linked_weights, weights, {memory.constant})"
        yield _Expectation("whether the linked weights are the verified ones", f"!{differs}", True)


def _evaluate(
    scratch: Path,
    manifest: Manifest,
    expectations: list[_Expectation],
    weights: bytes,
    is_linked: bool,
) -> list[float]:
    name = manifest.name
    context = {
        **dict(manifest),
        "run_symbol": manifest.run_symbol,
        "checks_state": f"{name}_check_state(" in (scratch / f"{name}.h").read_text("utf-8"),
        "program": _PROGRAM,
        "expectations": expectations,
        "is_linked": is_linked,
    }
    source, code = scratch / "glowbridge-facts.cpp", scratch / "glowbridge-facts.o"
    source.write_bytes(render_templates(Path(__file__).parent, context)["headers.cpp"])
    toolchain.compile_object(source, code, resolve_target("host"), ["-O0"])
    library = toolchain.link_shared([code])

    size = len(weights) or ALIGNMENT
    constants = Region.within("weights", np.empty(guarded_size(size), np.uint8), size).contents
    constants[: len(weights)] = np.frombuffer(weights, np.uint8)
    found = np.zeros(len(expectations))
    regions = constants, np.zeros(manifest.memory.mutable, np.uint8), found.view(np.uint8)
    try:
        _native.Library(os.fsencode(library), (_PROGRAM,) * 3, *regions).run()
    except RuntimeError as error:
        raise ToolError(str(error)) from error
    return [*map(float, found)]

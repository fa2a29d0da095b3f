"""Builds the two object files that the runners link: the bundle's code and its C loader."""

from pathlib import Path

from glowbridge.bundle.folder import read_file
from glowbridge.bundle.manifest import Manifest
from glowbridge.targets import Target, toolchain

# Runners pass only the three regions, so this wrapper reads a step's length from the first bytes of
# the activations.
_STEP_OF_GIVEN_LENGTH = """
extern "C" int {name}_step_given(uint8_t *constants, uint8_t *tensors, uint8_t *activations) {{
  const int32_t length = *reinterpret_cast<volatile int32_t *>(activations);
  if (length == {most}) return {name}_step(constants, tensors, activations);
  return {name}_step_n(constants, tensors, activations, length);
}}
"""
# A stream's wrapper flushes at this length.
FLUSH = -(2**31)
_STEP_OR_FLUSH = """
extern "C" int {name}_step_given(uint8_t *constants, uint8_t *tensors, uint8_t *activations) {{
  const int32_t length = *reinterpret_cast<volatile int32_t *>(activations);
  if (length == INT32_MIN) return {name}_flush(constants, tensors, activations);
  if (length == {most}) return {name}_step(constants, tensors, activations);
  return {name}_step_n(constants, tensors, activations, length);
}}
"""


def build_objects(folder: Path, manifest: Manifest, target: Target, scratch: Path) -> list[Path]:
    """Copy or compile the two objects into `scratch`, and return their paths."""

    def copy(name: str, added: str = "") -> Path:
        (scratch / name).write_bytes(read_file(folder, manifest, name) + added.encode())
        return scratch / name

    name, steps = manifest.name, manifest.steps
    code, loader = scratch / f"{name}.o", scratch / f"{name}.cpp.o"
    if manifest.emitted_source and code.name not in manifest.checksums:
        copy(toolchain.KERNELS_HEADER)
        flags = [toolchain.OPTIMIZATION[manifest.optimize]]
        toolchain.compile_object(copy(f"{name}.layers.cpp"), code, target, flags)
    else:
        copy(code.name)
    copy(f"{name}.h")
    step = _STEP_OF_GIVEN_LENGTH.format(name=name, most=steps.most) if steps else ""
    if manifest.stream:
        step = _STEP_OR_FLUSH.format(name=name, most=manifest.largest_block)
    toolchain.compile_object(copy(f"{name}.cpp", step), loader, target, ["-O1"])
    return [code, loader]


def loader_functions(manifest: Manifest) -> tuple[str, str, str]:
    """The symbol names of the run, step and reset functions.

    A stream has no `run`, so what is timed and counted in its place is a step of a full block.
    """
    name = manifest.name
    step = "step_given" if manifest.steps or manifest.stream else "step"
    run = f"{name}_step" if manifest.stream else manifest.run_symbol
    return run, f"{name}_{step}", f"{name}_reset"

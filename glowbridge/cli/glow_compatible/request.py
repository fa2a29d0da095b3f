"""Translates the parsed flags of Glow's model-compiler into our options, with Glow's defaults."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from glowbridge.cli.glow_compatible.arguments import Arguments
from glowbridge.cli.glow_compatible.cpus import choose_target
from glowbridge.core.errors import UsageError
from glowbridge.frontend import load_model
from glowbridge.options import (
    ALL_LAYERS,
    BuildOptions,
    Interface,
    ModelOptions,
    parse_build_options,
    parse_model_options,
)
from glowbridge.targets.identifiers import bundle_name, glow_identifier

_INPUT = re.compile(r"(?P<name>[^,]+)(,(?P<type>\w+),\[(?P<shape>\d+(, *\d+)*)\])?")
_TYPES = ("float", "float16", "int32", "int64", "bool")
_SYMBOL = re.compile(r"(?P<name>[^,]+),(?P<size>\d+)")
_SPELLINGS = {
    "--shape": "-model-input=NAME,TYPE,[1,3,224,224]",
    "--dim": "-onnx-define-symbol=NAME,SIZE",
    "with -o": "with -emit-bundle=DIR",
}


@dataclass(frozen=True)
class Request:
    """The arguments for `compile_model`."""

    model: Path
    output: Path
    options: ModelOptions
    build: BuildOptions


def make_request(arguments: Arguments) -> Request:
    given = {name: values[-1] for name, values in arguments.items() if values}
    for required in ("model", "emit-bundle"):
        if required not in given:
            raise UsageError(f"-{required} is missing; write -model=MODEL -emit-bundle=DIR")
    model = Path(given["model"])
    name = _identifier("network-name", given.get("network-name", model.stem))
    entry = _identifier("main-entry-name", given.get("main-entry-name", name))
    interface = Interface(
        entry=None if entry == name else entry,
        dynamic=given.get("bundle-api") == "dynamic",
        carries_state="onnx-export-rnn-states" in arguments,
    )
    target, float_abi = choose_target(arguments)
    build = parse_build_options(
        name=name,
        weights_text=not interface.dynamic,
        target=target,
        float_abi=float_abi,
        verify="no-verify" not in arguments,
    )
    options = parse_model_options(
        shape=_shapes(arguments.get("model-input", [])),
        dim=_sizes(arguments.get("onnx-define-symbol", []), model),
        carry_state=ALL_LAYERS if interface.carries_state else (),
    )
    return Request(model, Path(given["emit-bundle"]), options, replace(build, interface=interface))


def with_glow_flag_hints(message: str) -> str:
    """Add to an error message the Glow spelling of each of our flags that it recommends."""
    hints = [
        f"\nHere {ours.strip()} is {glows}."
        for ours, glows in _SPELLINGS.items()
        if ours in message
    ]
    return "".join([message, *hints])


def _identifier(flag: str, text: str) -> str:
    name = glow_identifier(text)
    if (usable := bundle_name(name)) != name:
        raise UsageError(f"{name!r} can't name a C function and its files; pass -{flag}={usable}")
    return name


def _shapes(inputs: list[str]) -> list[str]:
    """Translate `-model-input` values into `--shape` values."""
    shapes = []
    for text in inputs:
        found = _INPUT.fullmatch(text)
        if found is None or found["type"] not in (None, *_TYPES):
            raise UsageError(
                f"-model-input={text} can't be honoured; write NAME,TYPE,[1,3,224,224], where the "
                f"type is the model's own and one of {', '.join(_TYPES)}"
            )
        if found["shape"]:
            shapes.append(f"{found['name']}={re.sub(', *', 'x', found['shape'])}:{found['type']}")
    return shapes


def _sizes(definitions: list[str], model: Path) -> dict[str, str]:
    """Translate `-onnx-define-symbol` values into `--dim` values."""
    sizes = {}
    for text in definitions:
        if not (found := _SYMBOL.fullmatch(text)):
            raise UsageError(f"can't read -onnx-define-symbol={text}; write it like batch,4")
        sizes[found["name"]] = found["size"]
    if not sizes:
        return {}
    # Glow's users also define the outputs' symbols. Shape inference finds those, so drop them.
    inputs = load_model(model, None, ModelOptions()).proto.graph.input
    used = {dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim}
    return {name: size for name, size in sizes.items() if name in used}

"""Makes a module of each kind of PyTorch file, and reads that."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from glowbridge.core.errors import ModelError
from glowbridge.frontend.failures import blame
from glowbridge.frontend.formats import Format
from glowbridge.frontend.pytorch.checkpoint import Weights, describe, find_modules, find_weights
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.frontend.pytorch.module import from_module
from glowbridge.frontend.pytorch.program import load_program
from glowbridge.frontend.pytorch.script_vetting import vet_script
from glowbridge.frontend.pytorch.tensors import with_shapes
from glowbridge.frontend.pytorch.unpickling import load_trusted, load_weights_only
from glowbridge.frontend.pytorch.user_code import UserCode
from glowbridge.frontend.pytorch.weights import ambiguous, load_weights
from glowbridge.graph.source import Source
from glowbridge.options import ModelOptions


def from_pytorch_file(path: Path, found: Format, examples: object, options: ModelOptions) -> Source:
    with quiet():
        if found is Format.TORCHSCRIPT:
            with blame(f"PyTorch can't load the TorchScript in {path}"):
                if not options.trust_pickle:
                    vet_script(path)
                script = torch.jit.load(path, "cpu")  # type: ignore[no-untyped-call]
            source = from_module(script, examples, options)
        elif found is Format.EXPORTED_PROGRAM:
            program = load_program(path, trusted=options.trust_pickle)
            source = from_module(
                program, with_shapes(program.name_examples(examples), options), options
            )
        elif options.module is None:
            source = from_module(
                _pickled_module(_open(path, found, options), path), examples, options
            )
        else:
            source = _with_user_code(UserCode(options.module), path, found, examples, options)
    return replace(source, name=Path(path.name.removesuffix(".tar")).stem)


def _with_user_code(
    code: UserCode, path: Path, found: Format, examples: object, options: ModelOptions
) -> Source:
    with code.active():
        content = _open(path, found, options, code)
        if _networks(content):
            module, notices = _pickled_module(content, path), list[str]()
        else:
            module, notices = load_weights(
                partial(code.build, options.module_arguments),
                _weights(content, path),
                path,
                keeps_versions=found is not Format.SAFETENSORS,
            )
        source = from_module(module, examples, options)
    # As a decorator, `active` lets `forward` import the user's modules in later calls too.
    return replace(
        source,
        run_original=source.run_original and code.active()(source.run_original),
        run_calls=source.run_calls and code.active()(source.run_calls),
        notices=(*notices, *source.notices),
    )


def _open(path: Path, found: Format, options: ModelOptions, code: UserCode | None = None) -> object:
    if found is Format.SAFETENSORS:
        with blame(f"{path} is damaged", "Download or save it again"):
            return safetensors.torch.load_file(path)
    if options.trust_pickle:
        return load_trusted(path, code.namespace if code else None)
    return load_weights_only(path)


def _weights(content: object, path: Path) -> list[Weights]:
    if tables := find_weights(content):
        return tables
    raise ModelError(
        f"{path} holds {type(content).__name__}, with no named tensors in it. "
        "Save the model with torch.save(model.state_dict(), FILE)"
    )


def _networks(content: object) -> dict[str, torch.nn.Module]:
    return {
        place: module
        for place, module in find_modules(content).items()
        if not place or any(True for _ in module.parameters())  # not a loss, say
    }


def _pickled_module(content: object, path: Path) -> torch.nn.Module:
    modules = _networks(content)
    if not modules:
        largest = max(_weights(content, path), key=lambda table: len(table.tensors))
        raise ModelError(
            f"{path} holds only weights (a state_dict), which are not a model: how the layers "
            "connect is in the Python class that they were saved from.\n"
            f"The keys show {describe(largest)}.\n"
            "Name that class and its input: --module FILE.py:Class --shape INPUT=1x3x224x224"
        )
    if len(set(modules.values())) > 1:
        raise ambiguous(path, list(modules))
    [module, *_] = modules.values()
    return module.float()

"""Loads a `torch.export` archive (`.pt2`) as a module that can be exported like any other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from glowbridge.core.errors import ModelError, UsageError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.recurrent_fusion import fuse_recurrent_layers
from glowbridge.frontend.pytorch.safety.exported_program import check_exported_program


class Program(torch.nn.Module):
    """Wraps an `ExportedProgram` so that it takes every argument by keyword.

    The program itself accepts only the mix of positional and keyword arguments that it was exported
    with.
    """

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        # Guards are Python source from the file, so they are off. Input shapes are still checked.
        self.program = program.module(check_guards=False)
        del self.program.train, self.program.eval  # On an exported module these two only raise.
        self.decomposed = fuse_recurrent_layers(self.program)
        arguments, keywords = program.example_inputs or _zero_inputs(program)
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or []
        self._positional = names[: len(arguments)] or [f"arg_{n}" for n in range(len(arguments))]
        self._examples: dict[str, Any] = dict(zip(self._positional, arguments, strict=True))
        self._examples.update(keywords)

    def forward(self, **named: object) -> object:
        arguments = [named.pop(name) for name in self._positional]
        return self.program(*arguments, **named)

    def name_examples(self, given: object) -> dict[str, Any]:
        """Returns the archive's example inputs by name, overridden by the `given` ones."""
        if given is None or isinstance(given, Mapping):
            return self._examples | dict(given or {})
        items = given if isinstance(given, tuple | list) else [given]
        if len(items) > len(self._examples):
            raise UsageError(f"there are more example inputs than {', '.join(self._examples)}")
        return self._examples | dict(zip(self._examples, items, strict=False))


def load_program(path: Path, *, trusted: bool) -> Program:
    """Loads an archive. Unless it is `trusted`, it is first checked for code that would run."""
    with wrap_errors(
        f"PyTorch can't load {path}", "Export it again, on the CPU, with this PyTorch"
    ):
        if not trusted:
            check_exported_program(path)
        with path.open("rb") as stream:
            program = torch.export.load(stream)
        _refuse_training_mode(program, path)
        return Program(program)


def _zero_inputs(program: torch.export.ExportedProgram) -> Any:
    """Builds example inputs of zeros, for an archive that was saved without any."""
    names = program.graph_signature.user_inputs
    fakes = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    zeros = [torch.zeros([int(size) for size in fake.shape], dtype=fake.dtype) for fake in fakes]
    return program.call_spec.in_spec.unflatten(zeros)


def _refuse_training_mode(program: torch.export.ExportedProgram, path: Path) -> None:
    """Raises if a dropout or batch norm was exported in training mode, which can't be undone."""
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
            drops = given.get("train") and given.get("p", given.get("dropout"))
            if drops or (given.get("training") and given.get("running_mean") is not None):
                raise ModelError(
                    f"{path} was exported in training mode, which layer {node.name!r} is fixed "
                    "in. Call model.eval(), and export it again"
                )

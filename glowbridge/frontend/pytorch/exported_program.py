"""Wraps a `torch.export` program, or its archive (`.pt2`), as a module like any other."""

import copy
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

    def __init__(self, unlifted: Any, example_inputs: Any, subject: object) -> None:
        """Takes over `unlifted`, which is as `ExportedProgram.module()` gives it."""
        super().__init__()
        _refuse_training_mode(unlifted.graph, subject)
        self.program, self.original_name = unlifted, _exported_class(unlifted.graph)
        self.decomposed = fuse_recurrent_layers(self.program)
        arguments, keywords = example_inputs or _zero_inputs(unlifted)
        names = unlifted.graph._codegen.pytree_info.orig_args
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
        return _from_program(program, path)


def as_program(model: object) -> Program | None:
    """Wraps an `ExportedProgram` or its `.module()`, and returns None for anything else."""
    subject = "the program"
    with wrap_errors(f"{subject} can't be read"):
        if isinstance(model, torch.export.ExportedProgram):
            return _from_program(model, subject)
        if not isinstance(model, torch.fx.GraphModule) or not hasattr(model, "_in_spec"):
            return None
        # The graph is edited later, so this has a copy of it. The weights are shared.
        return Program(torch.fx.GraphModule(model, copy.deepcopy(model.graph)), None, subject)


def _from_program(program: torch.export.ExportedProgram, subject: object) -> Program:
    # Guards are Python source from the file, so they are off. Input shapes are still checked.
    unlifted = program.module(check_guards=False)
    del unlifted.train, unlifted.eval  # On an exported module these two only raise.
    return Program(unlifted, program.example_inputs, subject)


def _exported_class(graph: torch.fx.Graph) -> str:
    """The name of the class that was exported, which the nodes record."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in graph.nodes)
    classes = (kind for stack in stacks for path, kind in stack.values() if not path)
    return str(next(classes, "Program")).rpartition(".")[2]


def _zero_inputs(unlifted: Any) -> Any:
    """Builds example inputs of zeros, for a program that has none."""
    fakes = [node.meta.get("val") for node in unlifted.graph.find_nodes(op="placeholder")]
    zeros = [
        torch.zeros([int(size) for size in x.shape], dtype=x.dtype) if torch.is_tensor(x) else x
        for x in fakes
    ]
    return unlifted._in_spec.unflatten(zeros)


def _refuse_training_mode(graph: torch.fx.Graph, subject: object) -> None:
    """Raises if a dropout or batch norm was exported in training mode, which can't be undone."""
    remedy = "Call model.eval(), and export it again"
    if any(getattr(node.target, "namespace", "") == "quantized_decomposed" for node in graph.nodes):
        remedy = "Call torchao's move_exported_model_to_eval on the converted module"
    for node in graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
            drops = given.get("train") and given.get("p", given.get("dropout"))
            if drops or (given.get("training") and given.get("running_mean") is not None):
                raise ModelError(
                    f"{subject} was exported in training mode, which layer {node.name!r} is fixed "
                    f"in. {remedy}"
                )

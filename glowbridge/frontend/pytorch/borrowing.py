"""Lends out a module in eval mode, and undoes whatever running it changes."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def borrowed(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, list[str]]]:
    """The module to run, and a list that afterwards holds the paths of what the run changed."""
    changed: list[str] = []
    protect = _copied if isinstance(module, torch.jit.ScriptModule) else _restored
    with protect(module, changed) as lent, torch.random.fork_rng(devices=[]), torch.no_grad():
        yield lent.eval(), changed


@contextlib.contextmanager
def _copied(module: torch.nn.Module, changed: list[str]) -> Iterator[torch.nn.Module]:
    """TorchScript keeps attributes where Python can't list them, so a copy runs."""
    twin = copy.deepcopy(module)
    yield twin
    before = dict(module.named_buffers())
    paths = [path for path, now in twin.named_buffers() if not _same(now, before[path])]
    graph: Any = module.inlined_graph
    paths += [node.s("name") for node in graph.findAllNodes("prim::SetAttr")]
    changed.extend(dict.fromkeys(paths))


@contextlib.contextmanager
def _restored(module: torch.nn.Module, changed: list[str]) -> Iterator[torch.nn.Module]:
    saved = [
        (path, part, dict(vars(part)), dict(part._buffers), _own_tensors(part))
        for path, part in module.named_modules()
    ]
    contents = {id(t): t.detach().clone() for *_, tensors in saved for t in tensors.values()}
    try:
        yield module
    finally:
        for path, part, attributes, buffers, tensors in saved:
            for key, now in _own_tensors(part).items():
                if key not in tensors or not _same(now, contents[id(tensors[key])]):
                    changed.append(f"{path}.{key}".lstrip("."))
            for store, entries in ((vars(part), attributes), (part._buffers, buffers)):
                store.clear()
                store.update(entries)
            for tensor in tensors.values():
                if not _same(tensor, contents[id(tensor)]):
                    tensor.data = contents[id(tensor)]


def _own_tensors(part: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that a forward pass might change: buffers, and attributes such as `(h, c)`."""
    tensors = {}
    for key, item in (*vars(part).items(), *part._buffers.items()):
        members = enumerate(item) if isinstance(item, tuple) else [(None, item)]
        for position, member in members:
            if isinstance(member, torch.Tensor):
                tensors[key if position is None else f"{key}[{position}]"] = member
    return tensors


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())

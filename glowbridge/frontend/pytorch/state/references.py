"""Lists everywhere that `forward` could keep state: attributes, class variables, globals, closures.

It walks the Python objects that a module can reach, and stays out of installed libraries.
`snapshot.py` records their values.
"""

import argparse
import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

MISSING: Any = object()  # the value of a reference that isn't set
CONTAINERS = (list, dict, set, deque)
MAX_ITEMS = 10_000  # A longer container is data, such as a vocabulary, and isn't searched.

_MAX_HOPS = 3  # how far to follow other objects and functions from a layer
_MODULE_KEYS = frozenset(vars(torch.nn.Module()))
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy"})
_INSTALLED = (
    *(Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib")),
    Path(torch.__file__).parents[1],
    Path(__file__).parents[3],
)


@dataclass(frozen=True)
class Reference:
    """A readable and writable slot: an entry of a dict, or an attribute of an object."""

    path: str = field(compare=False)  # its name in the user's code, such as `encoder.cache`
    owner: Any = field(compare=False)
    key: str
    owner_id: int

    @classmethod
    def of(cls, path: str, owner: object, key: str) -> "Reference":
        return cls(path, owner, key, id(owner))

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.key, MISSING)
        try:
            return getattr(self.owner, self.key)
        except (AttributeError, ValueError):  # An empty closure cell raises ValueError.
            return MISSING

    def set(self, value: object) -> None:
        if value is self.get():
            return
        if not isinstance(self.owner, dict):
            if value is MISSING:
                delattr(self.owner, self.key)
            else:
                setattr(self.owner, self.key, value)
        elif value is MISSING:
            del self.owner[self.key]
        else:
            self.owner[self.key] = value


class ObjectGraph:
    """Every mutable object that can be reached from the roots, in breadth-first order."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.containers: list[Any] = []
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.single_refs: list[Reference] = []
        # Each has the prefix of its entries' paths, the entries, and the keys to ignore.
        self._namespaces: list[tuple[str, dict[str, Any], frozenset[str]]] = []
        self._split: set[int] = set()
        seen: dict[int, object] = {}
        pending = deque((path, root, 0) for path, root in roots.items())
        while pending:
            path, item, hops = pending.popleft()
            if id(item) in seen or isinstance(item, str | int | float | None):
                continue
            seen[id(item)] = item
            if isinstance(item, torch.nn.Module):
                hops = 0
            elif has_attributes(item) or callable(item):
                hops += 1
            if hops <= _MAX_HOPS:
                pending += [(name, part, hops) for name, part in self._visit(path, item)]

    def refs(self) -> list[Reference]:
        """Lists the references as they are now, since a call can add attributes."""
        named = [
            Reference.of(f"{prefix}{key}", namespace, key)
            for prefix, namespace, ignored in self._namespaces
            for key in namespace
            if key not in ignored
        ]
        return [ref for ref in (*named, *self.single_refs) if id(ref.get()) not in self._split]

    def split(self, ref: Reference) -> None:
        """From now on, lists each entry of the dict at `ref` in place of the whole dict."""
        self._split.add(id(ref.get()))
        self._namespaces.append((f"{ref.path}_", ref.get(), frozenset()))

    def _visit(self, path: str, item: Any) -> Iterator[tuple[str, object]]:
        """Records `item` if it is mutable, and yields each object inside it with its path."""
        if is_array(item):
            self.arrays.append(item)
        elif isinstance(item, torch.jit.ScriptModule):
            yield from item.named_buffers(path)
        elif isinstance(item, torch.nn.Module):
            yield from self._visit_module(path, item)
        elif isinstance(item, (*CONTAINERS, tuple)):
            if isinstance(item, CONTAINERS):
                self.containers.append(item)
            if len(item) <= MAX_ITEMS:
                entries = item.items() if isinstance(item, dict) else enumerate(item)
                yield from ((f"{path}_{key}", part) for key, part in entries)
        elif isinstance(item, types.MethodType):
            yield from ((path, item.__func__), (path, item.__self__))
        elif isinstance(item, functools.partial):
            yield from ((path, part) for part in (item.func, item.args, item.keywords))
        elif isinstance(item, types.FunctionType):
            yield from self._visit_function(item)
        elif isinstance(item, types.BuiltinMethodType):  # such as a list's `append`
            yield path, item.__self__
        elif isinstance(item, type):
            yield from self._visit_class(item)
        elif has_attributes(item):
            yield from self._visit_namespace(path, getattr(item, "__dict__", {}))
            for key in getattr(item, "__slots__", ()):
                yield self._visit_reference(_join(path, key), item, key)
            yield path, type(item)

    def _visit_module(self, path: str, module: torch.nn.Module) -> Iterator[tuple[str, object]]:
        self.containers.append(module._modules)
        yield from ((_join(path, key), child) for key, child in module._modules.items())
        yield from self._visit_namespace(path, module._buffers)
        yield from self._visit_namespace(path, module._parameters)
        yield from self._visit_namespace(path, vars(module), _MODULE_KEYS)
        yield path, module._forward_pre_hooks
        yield path, module._forward_hooks
        yield path, module._non_persistent_buffers_set
        yield path, type(module)

    def _visit_namespace(
        self, path: str, namespace: dict[str, Any], ignored: frozenset[str] = frozenset()
    ) -> Iterator[tuple[str, object]]:
        self.containers.append(namespace)
        self._namespaces.append((_join(path, ""), namespace, ignored))
        yield from ((_join(path, key), x) for key, x in namespace.items() if key not in ignored)

    def _visit_class(self, kind: type) -> Iterator[tuple[str, object]]:
        file = getattr(sys.modules.get(kind.__module__), "__file__", "")
        if kind.__module__.partition(".")[0] in _LIBRARIES or not _is_user_code(file):
            return
        yield from (("", base) for base in kind.__bases__)
        for key, member in vars(kind).items():
            if isinstance(member, types.FunctionType):
                yield key, member
            elif not key.startswith("__") and not hasattr(member, "__get__"):
                yield self._visit_reference(f"{kind.__name__}.{key}", kind, key)

    def _visit_function(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        if hasattr(function, "__wrapped__"):  # It has a decorator, such as torch.no_grad.
            yield "", function.__wrapped__
        if not _is_user_code(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield self._visit_reference(name, cell, "cell_contents")
        for name in sorted(_names(code) & function.__globals__.keys()):
            yield self._visit_reference(name, function.__globals__, name)
        yield function.__name__, function.__defaults__

    def _visit_reference(self, path: str, owner: object, key: str) -> tuple[str, object]:
        ref = Reference.of(path, owner, key)
        self.single_refs.append(ref)
        return path, ref.get()


def is_array(item: object) -> bool:
    """Whether the item is a dense tensor or a NumPy array that holds numbers."""
    if isinstance(item, torch.Tensor):
        return item.layout == torch.strided and not item.is_meta
    return isinstance(item, np.ndarray) and not item.dtype.hasobject


def has_attributes(item: object) -> bool:
    """Whether the item is an object whose attributes belong to the model, and not to a library."""
    if isinstance(item, types.SimpleNamespace | argparse.Namespace):
        return True
    return type(item).__module__.partition(".")[0] not in _LIBRARIES


def _is_user_code(file: str | None) -> bool:
    return not file or not any(map(Path(file).is_relative_to, _INSTALLED))


def _names(code: types.CodeType) -> set[str]:
    """The global and attribute names that the code uses, including in its nested functions."""
    inner = (_names(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)

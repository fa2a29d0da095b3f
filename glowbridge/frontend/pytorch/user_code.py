"""Imports what `--module` names, without writing beside it or leaving it in the process."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from glowbridge.core.errors import UsageError
from glowbridge.core.wording import closest
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.pytorch.export import quiet


class UserCode:
    """The code behind one `--module`. `forward` may import too, so it also runs while `active`."""

    def __init__(self, flag: str) -> None:
        self._flag = f"--module {flag}"
        self._location, _, self._attribute = flag.rpartition(":")
        if not self._location or not self._attribute:
            raise UsageError(
                f"can't read {self._flag}; write it like --module net.py:Net "
                "or --module package.module:make_net"
            )
        self._file = Path(self._location).absolute() if self._location.endswith(".py") else None
        if self._file and not self._file.is_file():
            raise UsageError(f"{self._flag}: there is no file {self._location}")
        roots = [self._file.parent, _package_root(self._file)] if self._file else []
        self._folders = [*roots, Path.cwd()]
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Afterwards the user's modules are put away, as the next model may have a `layers.py`."""
        path, no_bytecode, before = sys.path, sys.dont_write_bytecode, set(sys.modules)
        *own, working = map(str, self._folders)
        sys.path, sys.dont_write_bytecode = [*own, *path, working], True
        sys.modules.update(self._modules)
        try:
            with quiet():
                yield
        finally:
            added = [name for name in sys.modules.keys() - before if self._is_user_module(name)]
            self._modules = {name: sys.modules.pop(name) for name in added}
            sys.path, sys.dont_write_bytecode = path, no_bytecode

    @functools.cached_property
    def namespace(self) -> ModuleType:
        """The Python module. The first use imports it, and has to be while `active`."""
        importlib.invalidate_caches()
        with wrap_errors(f"{self._flag} can't be imported"):
            if self._file is None:
                return importlib.import_module(self._location)
            name = ".".join(self._file.relative_to(_package_root(self._file)).with_suffix("").parts)
            if (self._file.parent / "__init__.py").exists():
                return importlib.import_module(name.removesuffix(".__init__"))
            spec = importlib.util.spec_from_file_location(name, self._file)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(name, module)
            spec.loader.exec_module(module)
            return module

    def build(self, arguments: Mapping[str, Any]) -> torch.nn.Module:
        factory: Any = self.namespace
        for name in self._attribute.split("."):
            if not hasattr(factory, name):
                public = [other for other in dir(factory) if not other.startswith("_")]
                raise UsageError(
                    f"{self._flag}: there is no {name!r}. The closest are {closest(name, public)}"
                )
            factory = getattr(factory, name)
        remedy = "Its arguments are given as --module-arg NAME=VALUE"
        with wrap_errors(f"{self._flag} fails", remedy), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for tensors that are drawn here and are not among the weights
            module = factory if isinstance(factory, torch.nn.Module) else factory(**arguments)
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"{self._flag} gives {type(module).__name__}, not a torch.nn.Module")
        return module

    def _is_user_module(self, name: str) -> bool:
        """By where its top package lies: a virtual environment may be inside these folders."""
        spec = getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None)
        if spec is None or spec.name == "glowbridge":
            return False
        paths = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(path).parent in self._folders for path in paths)


def _package_root(file: Path) -> Path:
    """The folder from which the file's relative imports work."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())

"""Unpickles what `torch.save` wrote. The file can run code only with `--trust-pickle`.

Checkpoints often hold harmless objects beside the weights, such as an `argparse.Namespace`.
`weights_only` would refuse the file for those, so they are loaded as inert stubs.
"""

import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.frontend.errors import wrap_errors

_STUB_MARK = "_glowbridge_stand_in"


class _Ignored:
    """A stub for a training run's settings and scores, which aren't needed."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


class _ScriptObjectStub(_Ignored):
    """A stub for a C++ object. It keeps the state, as that may be a quantized layer's weights."""

    state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state

    def unpacked(self) -> object:
        """The packed weights of a layer of `quantize_dynamic`, or else this stub."""
        ops = torch.ops.quantized
        match self.state:
            case ((torch.Tensor() as weight, torch.Tensor() | None as bias), str(name)) if (
                name.endswith(".LinearPackedParamsBase")
            ):
                pack = ops.linear_prepack if weight.is_quantized else ops.linear_prepack_fp16
                return pack(weight, bias)
            case (("quantized_dynamic", biases, _, flags, [_ScriptObjectStub(), _] as stubs), _):
                weights = (stub.unpacked() for stub in stubs)
                return ops.make_quantized_cell_params_dynamic(*weights, *biases, any(flags))
            case (("quantized_fp16", _, _, _, [_ScriptObjectStub(), _] as stubs), _):
                return ops.make_quantized_cell_params_fp16(*(stub.unpacked() for stub in stubs))
        return self


class _DictStub:
    """A stub for a dict subclass. It makes an OrderedDict, which the safe unpickler can fill."""

    def __new__(cls, *_arguments: object) -> Any:
        stub: OrderedDict[Any, Any] = OrderedDict()
        vars(stub)[_STUB_MARK] = True
        return stub


_IGNORED = {
    "argparse": "Namespace",
    "builtins": "bool dict float frozenset int list range slice str tuple",
    "datetime": "date datetime timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any",
}
_DICTIONARIES = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "yacs.config.CfgNode",
)
_STUBS: list[Any] = [
    *(
        (_Ignored, f"{package}.{name}")
        for package, names in _IGNORED.items()
        for name in names.split()
    ),
    *((_DictStub, name) for name in _DICTIONARIES),
    (_ScriptObjectStub, "torch.ScriptObject"),
]


def load_weights_only(path: Path) -> object:
    """Loads a checkpoint without running code from it."""
    with wrap_errors(f"{path} is damaged, or PyTorch didn't save it", "Download or save it again"):
        try:
            with torch.serialization.safe_globals(_STUBS):
                # Python 2 pickled bytes as text. latin1 decodes any of it, though PyTorch warns.
                content = torch.load(path, "cpu", weights_only=True, encoding="latin1")
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = f"the Python object {found[1]!r}" if found else "more than tensors"
            raise ModelError(
                f"{path} is a pickle that holds {what}, so opening it could run any code. If you "
                "trust its source, add --trust-pickle. Otherwise ask for the model's state_dict"
            ) from error
        for entries in (item for item in _nested(content) if isinstance(item, dict)):
            stubs = {k: x for k, x in entries.items() if isinstance(x, _ScriptObjectStub)}
            entries.update({key: stub.unpacked() for key, stub in stubs.items()})
        return content


def contains_stub(content: object) -> bool:
    """Whether `load_weights_only` put a stub anywhere inside `content`."""
    return any(
        isinstance(item, _Ignored) or item is _Ignored or hasattr(item, _STUB_MARK)
        for item in _nested(content)
    )


def _nested(content: object) -> Iterator[object]:
    """Yields `content`, and everything in the containers inside it."""
    pending, seen = [content], set()
    while pending:
        yield (item := pending.pop())
        if isinstance(item, dict | list | tuple | set) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, dict) else item


def load_trusted(path: Path, script: ModuleType | None) -> object:
    """Loads any pickle. `script` supplies the classes that were in `__main__` when it was saved."""
    remedy = "If it needs a class of yours, name that with --module FILE.py:Class"
    main = sys.modules["__main__"]
    with wrap_errors(f"{path} can't be unpickled", remedy):
        sys.modules["__main__"] = script or main
        try:
            return torch.load(path, "cpu", weights_only=False, encoding="latin1")
        finally:
            sys.modules["__main__"] = main

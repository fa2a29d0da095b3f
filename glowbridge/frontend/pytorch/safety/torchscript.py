"""Refuses a TorchScript archive that could do more than compute.

`torch.jit.load` already runs some of an archive's code: `__setstate__`, and the default values of
arguments. So the archive is checked as text, before PyTorch compiles any of it. It passes only in
the form that `torch.jit.save` writes, where every operator is called by its full name.
"""

import pickletools
import re
from pathlib import Path
from typing import Any

import torch

from glowbridge.frontend.pytorch.safety.allowlist import (
    UnsafeError,
    is_safe_operator,
    report_unsafe,
)

_PLAIN_RECORD = re.compile(
    r"version|byteorder|\.data/\w+|extra/.*|(data|constants|traced_inputs|bytecode)/[\w.]+"
    r"|bytecode\.pkl|mobile_debug(_handles)?\.pkl"  # Only the mobile runtime reads these.
)
_PICKLED_RECORD = re.compile(r"(data|constants|traced_inputs)\.pkl|code/.*\.debug_pkl")
_CODE_RECORD = re.compile(r"code/.*\.py")
_FLATBUFFER = b"PTMF"  # PyTorch checks for this magic number before it checks for a zip file.

# These native classes only hold the packed weights of quantized layers.
_PACKED_WEIGHTS = re.compile(r"__torch__\.torch\.classes\.(quantized|rnn)\.\w+")
_BUILDER = re.compile(
    r"torch\._utils\._rebuild_\w+|torch\.jit\._pickle\.\w+|collections\.OrderedDict"
    r"|torch\.\w+|(builtins|__builtin__)\.complex|torch\._tensor\._rebuild_from_type_v2"
)
_TOKEN = re.compile(
    r"""
      "(?!"")(?:[^"\\\n]|\\.)*"         # a string
    | \d+\.?\d*(?:e[+-]?\d+)?           # a number
    | \.\w+                             # an attribute of the value before it
    | ^\ +(?:ops|torch)\ :\             # the declaration of an attribute
    | (?P<name>[A-Za-z_]\w*(?:\.\w+)*)(?P<call>\()?
    | [-+*/%@&|^~!<>=()\[\]{}:,.\ \n]
    | (?P<other>[\s\S])
    """,
    re.VERBOSE | re.ASCII | re.MULTILINE,
)


def check_torchscript(path: Path) -> None:
    """Raises unless every record in the archive is known to be safe to load."""
    with report_unsafe(path), path.open("rb") as stream:
        if stream.read(8)[4:] == _FLATBUFFER:
            raise UnsafeError("a flatbuffer")
        stream.seek(0)
        reader: Any = torch._C.PyTorchFileReader(stream)  # `torch.jit.load` uses this same reader.
        for name in reader.get_all_records():
            if _CODE_RECORD.fullmatch(name):
                _check_code(reader.get_record(name).decode("latin1"), name)
            elif _PICKLED_RECORD.fullmatch(name):
                _check_pickle(reader.get_record(name))
            elif not _PLAIN_RECORD.fullmatch(name):
                raise UnsafeError(f"the record {name!r}")


def _check_pickle(content: bytes) -> None:
    """Checks each GLOBAL opcode, the only way for this unpickler to name a class or function."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name == "GLOBAL":
            name = str(argument).replace(" ", ".")
            if not (_is_plain_class(name) or _BUILDER.fullmatch(name)):
                raise UnsafeError(f"an object of the class {name!r:.80}")


def _check_code(source: str, record: str) -> None:
    """Tokenizes TorchScript source, and checks each operator and class that it names."""
    for token in _TOKEN.finditer(source):
        if token["other"]:  # Comments and other quotes could hide code from this check.
            raise UnsafeError(f"the character {token['other']!r} in the code of {record!r}")
        name = token["name"] or ""
        match name.split("."):
            case ["torch", operator] if token["call"] and is_safe_operator("aten", operator):
                pass
            case ["ops", namespace, operator] if token["call"] and is_safe_operator(
                namespace, operator
            ):
                pass
            case ["torch" | "ops", *_]:
                raise UnsafeError(f"the operator {name!r:.80}")
            case ["__torch__", *_] if not _is_plain_class(name):
                raise UnsafeError(f"the class {name!r:.80}")


def _is_plain_class(name: str) -> bool:
    """Whether the class is defined in the archive's own code, or only holds packed weights.

    A bare namespace is refused, since the code could reach a native class through a variable.
    """
    if _PACKED_WEIGHTS.fullmatch(name):
        return True
    native = "__torch__.torch.classes."
    leads_to_native = native.startswith(f"{name}.") or name.startswith(native)
    return name.startswith("__torch__.") and not leads_to_native

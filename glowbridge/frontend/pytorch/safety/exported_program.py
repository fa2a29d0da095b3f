"""Refuses a `torch.export` archive from which PyTorch would run code.

`torch.export.load` has no safe mode. It unpickles some records without restriction, and others
whenever `weights_only` fails. It loads shared libraries, evaluates size expressions, imports the
modules that argument structures name, and writes names into Python source. So an archive passes
only if each record and each string in its graph is of a form that is known to be harmless.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive import PT2ArchiveReader

from glowbridge.frontend.pytorch.safety.allowlist import (
    UnsafeError,
    is_safe_operator,
    report_unsafe,
)

_PLAIN_RECORD = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*"
    r"|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_JSON_RECORD = re.compile(r"models/\w+\.json|data/(weights|constants)/\w+_config\.json")
_PICKLED_RECORD = re.compile(r"data/sample_inputs/\w+\.pt")

_NAME = re.compile(r"[\w.+-]*")
_TENSOR_OPERATOR = re.compile(r"torch\.ops\.(aten|quantized_decomposed)\.(\w+)\.(?!__)\w+")
_OTHER_OPERATOR = re.compile(
    r"torch\.ops\.higher_order\.(cond|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|torch\.sym_[a-z]+|math\.[a-z\d]+"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|[lg][te]|and_|or_)"
)
_OPERATOR_KEYS = frozenset({"target", "as_operator"})
_PATTERNS = {"path_name": re.compile(r"(weight|tensor)_\d+")}
# These fields hold text that PyTorch only stores or quotes, or guards, which `Program` never runs.
_INERT_KEYS = frozenset({"metadata", "as_string", "as_strings", "torch_version", "guards_code"})
_NAMED_TABLES = re.compile(r"config|\w+_values|as_string_to_argument")
_NESTED_JSON_KEYS = frozenset({"in_spec", "out_spec", "context"})
_IMPORTING_KEYS = frozenset({"__enum__", "default_factory_module"})
# A size may use SymPy's classes, symbols such as `s27` and a few functions, but no Python builtin.
_SIZE_NAME = re.compile(r"[A-Z][A-Za-z]+|[a-z]{1,3}\d+|floor|ceiling|oo|int_oo")
_SIZE_TEXT = re.compile(r"[a-z]{1,3}\d+|[\d.e+-]+")
_SIZE_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Load, ast.Tuple),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)


def check_exported_program(path: Path) -> None:
    """Raises unless every record in the archive is known to be safe to load."""
    with report_unsafe(path):
        with zipfile.ZipFile(path) as archive:
            # With this record, any failure to load falls back on a format that is all pickles.
            if "version" in archive.namelist():
                raise UnsafeError("the pickled format of PyTorch 2.7 and older")
        with PT2ArchiveReader(str(path)) as reader:
            for name in reader.get_file_names():
                if not _PLAIN_RECORD.fullmatch(name):
                    _check_record(name, reader.read_bytes(name))


def _check_record(name: str, content: bytes) -> None:
    if _JSON_RECORD.fullmatch(name):
        _check_json(json.loads(content), "")
    elif not _PICKLED_RECORD.fullmatch(name):
        raise UnsafeError(f"the record {name!r}")
    elif content:
        try:
            torch.load(io.BytesIO(content), weights_only=True)
        except pickle.UnpicklingError:
            raise UnsafeError(f"Python objects in {name!r}") from None


def _check_json(item: Any, key: str) -> None:
    """Checks each string in a JSON value, where `key` is the field that holds the value."""
    if isinstance(item, dict):
        if item.get("use_pickle") or not _IMPORTING_KEYS.isdisjoint(item):
            raise UnsafeError("a Python object")
        for inner, part in item.items():
            _check_text(inner, "")
            # Its keys are user names, and could imitate any field.
            if _NAMED_TABLES.fullmatch(key):
                _check_json(part, "")
            elif inner not in _INERT_KEYS:
                _check_json(part, inner)
    elif isinstance(item, list):
        for part in item:
            _check_json(part, key)
    elif isinstance(item, str):
        _check_text(item, key)


def _check_text(text: str, key: str) -> None:
    if key in _NESTED_JSON_KEYS and text.startswith(("[", "{", '"')):
        _check_json(json.loads(text), "")
    elif key == "expr_str":
        if not all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval")))):
            raise UnsafeError(f"the size {text!r:.80}")
    elif key in _OPERATOR_KEYS:
        named = _TENSOR_OPERATOR.fullmatch(text)
        if not (is_safe_operator(*named.groups()) if named else _OTHER_OPERATOR.fullmatch(text)):
            raise UnsafeError(f"the operator {text!r:.80}")
    elif not _PATTERNS.get(key, _NAME).fullmatch(text):
        raise UnsafeError(f"the name {text!r:.80}")


def _is_arithmetic(node: ast.AST) -> bool:
    """Whether a node of a symbolic size's expression is safe for SymPy to evaluate."""
    if isinstance(node, ast.Name):
        return bool(_SIZE_NAME.fullmatch(node.id))
    if isinstance(node, ast.Constant):  # SymPy evaluates strings as well.
        is_text = isinstance(node.value, str | bytes)
        return not is_text or bool(_SIZE_TEXT.fullmatch(str(node.value)))
    return isinstance(node, _SIZE_SYNTAX)

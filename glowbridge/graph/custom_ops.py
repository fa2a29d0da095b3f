"""The nodes that a C function of the user's computes, and the C code around that function.

The front end marks such a node with an attribute that holds the function's source. So the model
that a bundle keeps can be compiled again. It removes the marks of any model that it reads, so code
comes only from `--custom-op`, or from a bundle, which is machine code anyway.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from glowbridge.core.errors import ModelError, ToolError
from glowbridge.core.strings import format_shape
from glowbridge.graph.network import static_shape
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import dtype_of
from glowbridge.targets import Target
from glowbridge.targets.toolchain import compile_c

MARK = "glowbridge_custom_op"
# A normalized node has this domain, and `DOMAIN.NAME` as its type. No pass can then take it for a
# standard operator of the same name.
DOMAIN = "custom"
_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class CustomFunctionError(ModelError):
    """The user's function crashes, or touches memory that it shouldn't."""


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Mark:
    """What the front end knows of a node."""

    operator: str  # `DOMAIN.NAME`
    source: str
    # The type and the shape that the model declares for each output. None stands for whatever it
    # leaves open, which is then taken from the first input.
    outputs: list[tuple[str | None, list[int | None] | None]]
    has_reference: bool  # Whether ONNX Runtime can run the node without the function.

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class CustomCall:
    """A function with the types, shapes and attributes of one layer."""

    operator: str
    source: str
    inputs: tuple[TensorType | None, ...]  # An input that is left out is a null pointer.
    outputs: tuple[TensorType, ...]
    attributes: tuple[tuple[str, str], ...]  # Each macro's name, and its value in C.

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        inputs = [TensorType(dtype_of(x).name, static_shape(x)) if x else None for x in node.inputs]
        return cls.with_inputs(node.attributes, inputs)

    @classmethod
    def with_inputs(
        cls, attributes: Mapping[str, ir.Attr], inputs: Sequence[TensorType | None]
    ) -> Self:
        mark, first = Mark.parse(attributes[MARK].as_string()), next(filter(None, inputs), None)
        outputs = tuple(_completed(*declared, first) for declared in mark.outputs)
        for tensor in filter(None, (*inputs, *outputs)):
            if tensor.dtype not in _C_TYPES:
                raise Refusal(f"C has no type for its {tensor.dtype}", "Cast it in the model")
        macros = sorted(
            (f"GLOWBRIDGE_ATTRIBUTE_{re.sub('[^0-9A-Za-z]', '_', name).upper()}", _c_value(given))
            for name, given in attributes.items()
            if name != MARK
        )
        return cls(mark.operator, mark.source, tuple(inputs), outputs, tuple(macros))

    @property
    def function(self) -> str:
        return self.operator.rpartition(".")[2]

    @property
    def title(self) -> str:
        return function_title(self.operator)

    @cached_property
    def symbol(self) -> str:
        """The name of the wrapper that calls this copy of the function."""
        return f"custom_{self.function}_{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"

    @property
    def tensors(self) -> dict[str, TensorType | None]:
        """The function's parameters, by name."""
        inputs = {f"input{index}": x for index, x in enumerate(self.inputs)}
        return inputs | {f"output{index}": y for index, y in enumerate(self.outputs)}

    @property
    def parameters(self) -> list[str]:
        return [
            f"{'const ' * name.startswith('input')}{_C_TYPES[x.dtype] if x else 'void'} *{name}"
            for name, x in self.tensors.items()
        ]

    def prototype(self, name: str | None = None) -> str:
        return f"void {name or self.function}({', '.join(self.parameters)})"

    def error(self, fault: str) -> CustomFunctionError:
        tensors = (
            f"{name} is {x.dtype} {format_shape(x.shape)}" for name, x in self.tensors.items() if x
        )
        return CustomFunctionError(f"{self.title} {fault} ({', '.join(tensors)})")

    def translation_unit(self) -> str:
        """Returns the user's source, after its macros and prototype, and before the wrapper.

        The prototype is static, so that any number of copies and bundles can be linked together.
        """
        macros = {f"GLOWBRIDGE_OP_{self.function}": "1", **dict(self.attributes)}
        for name, tensor in self.tensors.items():
            if tensor:
                prefix = f"GLOWBRIDGE_{name.upper()}"
                macros[f"{prefix}_SIZE"] = str(int(np.prod(tensor.shape)))
                macros[f"{prefix}_RANK"] = str(len(tensor.shape))
                macros |= {f"{prefix}_DIM{axis}": str(n) for axis, n in enumerate(tensor.shape)}
        call = f"{self.function}({', '.join(self.tensors)});"
        lines = [
            '#line 1 "glowbridge"',
            *(f"#include <{header}.h>" for header in ("stdbool", "stdint")),
            *(f"#define {name} {value}" for name, value in macros.items()),
            f"static {self.prototype()};",
            f"__attribute__((noinline)) {self.prototype(self.symbol)} {{ {call} }}",
            self.source,
        ]
        return "\n".join(lines) + "\n"

    def compile(self, output: Path, target: Target, flags: Sequence[str], caller: str = "") -> None:
        """Compiles the translation unit, followed by the C code in `caller`."""
        try:
            compile_c(self.translation_unit() + caller, output, target, flags, self.title)
        except ToolError as error:
            lacking = f"'{self.function}' has internal linkage but is not defined"
            if lacking not in str(error) or str(error).count("error:") > 1:
                raise
            file = json.loads(self.source.partition("\n")[0].removeprefix("#line 1 "))
            raise ToolError(
                f"can't compile {self.title} for {target.name}: {file} defines no function "
                f"{self.function}. Define it as `{self.prototype()}`"
            ) from error


def function_title(operator: str) -> str:
    return f"the function {operator.rpartition('.')[2]} of --custom-op {operator}"


def is_custom(node: ir.Node) -> bool:
    return MARK in node.attributes


def custom_calls(graph: ir.Graph) -> list[CustomCall]:
    """Returns the different calls in a normalized graph."""
    return list(dict.fromkeys(map(CustomCall.of, filter(is_custom, graph))))


def normalized_node(node: ir.Node, operands: Sequence[ir.Value | None]) -> ir.Node:
    mark = Mark.parse(node.attributes[MARK].as_string())
    attributes, count = node.attributes.values(), len(mark.outputs)
    return ir.Node(
        DOMAIN, mark.operator, operands, attributes, num_outputs=count, version=1, name=node.name
    )


def _completed(
    dtype: str | None, dims: Sequence[int | None] | None, first: TensorType | None
) -> TensorType:
    like = dict(enumerate(first.shape if first else ()))
    sizes = [like.get(axis) if n is None else n for axis, n in enumerate(dims or ())]
    if None in sizes or (first is None and None in (dtype, dims)):
        raise Refusal(
            "the model doesn't give the type and shape of its output",
            "Declare them in the graph's value_info",
        )
    shape = like.values() if dims is None else (n for n in sizes if n is not None)
    return TensorType(dtype or (first.dtype if first else ""), tuple(shape))


def _c_value(attribute: ir.Attr) -> str:
    """A list or a tensor becomes the initializer of a flat array."""
    value: Any = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        value = value.numpy().ravel().tolist()
    is_list = isinstance(value, list | tuple)
    items = []
    for item in value if is_list else [value]:
        if isinstance(item, str | bytes):
            data = item.encode() if isinstance(item, str) else item
            items.append('"' + "".join(f"\\{byte:03o}" for byte in data) + '"')
        elif isinstance(item, float):
            with np.errstate(over="ignore"):
                digits = f"{np.float32(item)!s}f"
            digits = digits.replace("inff", "__builtin_inff()")
            items.append(f"({digits.replace('nanf', '(0.0f / 0.0f)')})")
        elif isinstance(item, int):
            items.append(f"({int(item)})")
        else:
            raise Refusal(f"its attribute {attribute.name} holds neither numbers nor text")
    return f"{{{', '.join(items)}}}" if is_list else items[0]

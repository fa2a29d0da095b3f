"""The arguments and flags, declared once for all the commands that take them."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_MODEL = "Model"
_BUILD = "Build"
_GLOW = "Glow"

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX, PyTorch or TensorFlow file.")]
BundlePath = Annotated[Path, Argument(metavar="DIR", help="A bundle's folder.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")]
Pybind = Annotated[
    bool,
    Option("--pybind", help="Verify through the bundle's own pybind11 module; needs a compiler."),
]


def _repeated(metavar: str, text: str) -> tuple[Any, None]:
    return Annotated[
        list[str] | None, Option(metavar=metavar, help=text, rich_help_panel=_MODEL)
    ], None


def _single(flag: str, metavar: str, text: str) -> tuple[Any, None]:
    return Annotated[
        str | None, Option(flag, metavar=metavar, help=text, rich_help_panel=_MODEL)
    ], None


def _switch(flag: str, text: str) -> tuple[Any, bool]:
    return Annotated[bool, Option(flag, help=text, rich_help_panel=_MODEL)], False


# The arguments of `parse_model_flags`, each with its annotation and default.
_CODE_FLAGS = {
    "module": _single(
        "--module", "FILE.py:Class", "Run this code to build the network for PyTorch weights."
    ),
    "module_arg": _repeated("NAME=VALUE", "An argument for --module, such as num_classes=10."),
    "trust_pickle": _switch(
        "--trust-pickle", "Open a pickled module, which runs code from the file."
    ),
}
_MODEL_FLAGS = {
    "shape": _repeated("NAME=SHAPE", "An input's shape, such as image=1x3x224x224."),
    "dim": _repeated("NAME=N", "A named dimension's size, such as batch=4."),
    "const": _repeated("NAME=VALUE", "Fix an input's value, such as sr=16000."),
    "state": _repeated("IN=OUT", "Carry the output OUT to the input IN at each step."),
    "no_state": _switch("--no-state", "Don't turn recurrent layers' state into inputs."),
    "capacity": (
        Annotated[
            int | None,
            Option(metavar="N", help="The tokens that a decoder holds.", rich_help_panel=_MODEL),
        ],
        None,
    ),
    "layout": _single("--layout", "nhwc", "Make image inputs and outputs channels-last."),
    "input_tensor": _repeated("NAME", "Start the model at this tensor."),
    "output_tensor": _repeated("NAME", "End the model at this tensor."),
    **_CODE_FLAGS,
}
ModelFlags = dict[str, Any]


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command all the model flags, in place of its parameter `model_flags`."""
    return _with_flags(command, _MODEL_FLAGS)


def with_code_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The same with only the flags that run the user's code, which no bundle records."""
    return _with_flags(command, _CODE_FLAGS)


def _with_flags(command: Callable[..., None], declared: dict[str, Any]) -> Callable[..., None]:
    @functools.wraps(command)
    def gathering(**arguments: Any) -> None:
        command(model_flags={name: arguments.pop(name) for name in declared}, **arguments)

    parameters = [p for p in signature(command).parameters.values() if p.name != "model_flags"]
    parameters += [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
        for name, (annotation, default) in declared.items()
    ]
    vars(gathering)["__signature__"] = Signature(parameters)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


Name = Annotated[
    str | None,
    Option(
        "--name",
        metavar="NAME",
        help="The entry point's name and the files' stem; by default, the model's.",
        rich_help_panel=_BUILD,
    ),
]
Target = Annotated[
    str, Option(metavar="CPU", help="One of `glowbridge targets`.", rich_help_panel=_BUILD)
]
FloatAbi = Annotated[
    str | None,
    Option(metavar="hard|softfp|soft", help="The firmware's float ABI.", rich_help_panel=_BUILD),
]
Optimize = Annotated[
    str | None,
    Option(
        metavar="speed|size",
        help="What to favour; by default, size on microcontrollers.",
        rich_help_panel=_BUILD,
    ),
]
MaxRam = Annotated[
    str | None,
    Option(metavar="SIZE", help="Fail above this RAM, such as 64KiB.", rich_help_panel=_BUILD),
]
MaxFlash = Annotated[
    str | None,
    Option(metavar="SIZE", help="Fail above this much code and weights.", rich_help_panel=_BUILD),
]
Cc = Annotated[
    str | None,
    Option(metavar="COMMAND", help="Build with this C++ compiler.", rich_help_panel=_BUILD),
]
Backend = Annotated[
    str | None,
    Option(
        metavar="builtin|glow",
        help="What makes the object; builtin by default.",
        rich_help_panel=_BUILD,
    ),
]
ModelCompiler = Annotated[
    str | None,
    Option(
        metavar="PATH", help="Glow's model-compiler; implies --backend glow.", rich_help_panel=_GLOW
    ),
]
GlowArg = Annotated[
    list[str] | None,
    Option(metavar="ARG", help="One more argument for model-compiler.", rich_help_panel=_GLOW),
]
GlowTimeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="How long model-compiler may take.", rich_help_panel=_GLOW),
]
KeepOnnx = Annotated[
    bool,
    Option(
        "--keep-onnx", help="Keep what Glow was given, as NAME.glow.onnx.", rich_help_panel=_GLOW
    ),
]
Unroll = Annotated[
    bool, Option("--unroll", help="Unroll recurrent layers over time.", rich_help_panel=_BUILD)
]
EmitSource = Annotated[
    bool,
    Option("--emit-source", help="Write portable C++ in place of NAME.o.", rich_help_panel=_BUILD),
]
WeightsText = Annotated[
    bool,
    Option(
        "--weights-text", help="Write NAME.weights.txt even above 16 MB.", rich_help_panel=_BUILD
    ),
]

"""The arguments and flags, declared once for all the commands that take them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_MODEL = "Model"
_BUILD = "Build"

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.")]
BundlePath = Annotated[Path, Argument(metavar="DIR", help="A bundle's folder.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")]
Pybind = Annotated[
    bool,
    Option("--pybind", help="Verify through the bundle's own pybind11 module; needs a compiler."),
]

Shape = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=SHAPE",
        help="An input's shape, such as image=1x3x224x224.",
        rich_help_panel=_MODEL,
    ),
]
Dim = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=N", help="A named dimension's size, such as batch=4.", rich_help_panel=_MODEL
    ),
]
Const = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUE", help="Fix an input's value, such as sr=16000.", rich_help_panel=_MODEL
    ),
]
State = Annotated[
    list[str] | None,
    Option(
        metavar="IN=OUT",
        help="Carry the output OUT to the input IN at each step.",
        rich_help_panel=_MODEL,
    ),
]
NoState = Annotated[
    bool,
    Option(
        "--no-state", help="Don't turn recurrent layers' state into inputs.", rich_help_panel=_MODEL
    ),
]

Name = Annotated[
    str | None,
    Option(
        "--name",
        metavar="NAME",
        help="The entry point's name and the files' stem; by default, the model's.",
        rich_help_panel=_BUILD,
    ),
]
Target = Annotated[str, Option(metavar="CPU", help="The CPU to build for.", rich_help_panel=_BUILD)]
Optimize = Annotated[
    str, Option(metavar="speed|size", help="What to favour.", rich_help_panel=_BUILD)
]
Cc = Annotated[
    str | None,
    Option(metavar="COMMAND", help="Build with this C++ compiler.", rich_help_panel=_BUILD),
]
Unroll = Annotated[
    bool, Option("--unroll", help="Unroll recurrent layers over time.", rich_help_panel=_BUILD)
]
WeightsText = Annotated[
    bool,
    Option(
        "--weights-text", help="Write NAME.weights.txt even above 16 MB.", rich_help_panel=_BUILD
    ),
]

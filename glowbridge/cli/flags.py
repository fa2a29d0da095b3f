"""The arguments and flags, declared once for all the commands that take them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX, PyTorch or TensorFlow file.")]
BundlePath = Annotated[Path, Argument(metavar="DIR", help="A bundle's folder.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON, and nothing else.")]

Given = dict[str, Any]  # by the names that the functions of `glowbridge.flags` have for them
_Command = Callable[..., None]
_REPEATED = list[str]


@dataclass(frozen=True)
class _Flag:
    usage: str  # the flag, and what follows it if it isn't a switch
    help: str
    kind: Any = str
    default: Any = None

    def parameter(self, panel: str | None) -> Parameter:
        flag, _, metavar = self.usage.partition(" ")
        option = Option(flag, metavar=metavar or None, help=self.help, rich_help_panel=panel)
        kind, default = (self.kind | None, self.default) if metavar else (bool, bool(self.default))
        name = flag.partition("/")[0].removeprefix("--").replace("-", "_")
        annotation = Annotated[kind, option]  # type: ignore[valid-type]
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _panel(title: str | None, *flags: _Flag) -> list[Parameter]:
    return [flag.parameter(title) for flag in flags]


# These run the user's code, so no bundle records them.
CODE = _panel(
    "Model",
    _Flag("--module FILE.py:Class", "Run this code to build the network for PyTorch weights."),
    _Flag(
        "--module-arg NAME=VALUE", "An argument for --module, such as num_classes=10.", _REPEATED
    ),
    _Flag("--trust-pickle", "Open a PyTorch file that can run code or touch files."),
)
MODEL = [
    *_panel(
        "Model",
        _Flag("--shape NAME=SHAPE", "An input's shape, such as image=1x3x224x224.", _REPEATED),
        _Flag("--dim NAME=N", "A named dimension's size, such as batch=4.", _REPEATED),
        _Flag("--const NAME=VALUE", "Fix an input's value, such as sr=16000.", _REPEATED),
        _Flag("--state IN=OUT", "Carry the output OUT to the input IN at each step.", _REPEATED),
        _Flag("--no-state", "Start every call afresh, keeping no state inside the model."),
        _Flag("--carry-state LAYER|all", "Carry this recurrent layer's state.", _REPEATED),
        _Flag("--capacity N", "The tokens that a decoder holds.", int),
        _Flag("--layout nhwc", "Make image inputs and outputs channels-last."),
        _Flag("--signature NAME", "The entry point of a .tflite that has several."),
        _Flag("--input-tensor NAME", "Start the model at this tensor.", _REPEATED),
        _Flag("--output-tensor NAME", "End the model at this tensor.", _REPEATED),
    ),
    *CODE,
    *_panel(
        "Quantizing",
        _Flag("--quantize int8|weights", "Compute in int8, or only store the weights in it."),
        _Flag("--calibration DATA.npz", "Samples of each input, along a first axis.", Path),
        _Flag("--keep-float LAYER", "Leave this layer as it is.", _REPEATED),
        _Flag("--int8-io", "Make the inputs and outputs int8 too."),
        _Flag("--accept-accuracy-loss", "Write it even below the accuracy limit."),
    ),
]
BACKEND = _panel(
    "Build", _Flag("--backend builtin|glow", "What makes the object; builtin by default.")
)
PYBIND = _panel(
    None, _Flag("--pybind", "Verify through the bundle's own pybind11 module; needs a compiler.")
)
BUILD = [
    *_panel(
        "Text",
        _Flag("--tokenizer FILE", "A tokenizer.json or a vocabulary.", Path),
        _Flag("--split characters|words", "How a plain vocabulary reads a text."),
        _Flag("--unknown-token TOKEN", "Stands for what a plain vocabulary lacks."),
        _Flag("--start-token TOKEN", "Begins each sequence."),
        _Flag("--end-token TOKEN", "Ends each sequence."),
        _Flag("--pad-token TOKEN", "Pads a short text."),
        _Flag("--pad right|left|none", "Pad a short text, even if that changes its result."),
        _Flag("--truncate right|left", "Cut a text that is too long."),
        _Flag("--text-input NAME=ROLE", "What an input gets, such as m=padding-mask.", _REPEATED),
        _Flag("--encoder DIR", "The bundle that feeds this decoder.", Path),
    ),
    *_panel(
        "Build",
        _Flag(
            "--name NAME", "The entry point's name and the files' stem; by default, the model's."
        ),
        _Flag("--target CPU", "One of `glowbridge targets`.", default="host"),
        _Flag("--float-abi hard|softfp|soft", "The firmware's float ABI."),
        _Flag("--optimize speed|size", "What to favour; by default, size on microcontrollers."),
        _Flag("--max-ram SIZE", "Fail above this RAM, such as 64KiB."),
        _Flag("--max-flash SIZE", "Fail above this much code and weights."),
        _Flag("--cc COMMAND", "Build with this C++ compiler."),
        _Flag("--emit-source", "Write portable C++ in place of NAME.o."),
        _Flag("--unroll", "Unroll recurrent layers over time."),
        _Flag("--weights-text", "Write NAME.weights.txt even above 16 MB."),
    ),
    *BACKEND,
    *_panel(
        "Glow",
        _Flag("--model-compiler PATH", "Glow's model-compiler; implies --backend glow."),
        _Flag("--glow-arg ARG", "One more argument for model-compiler.", _REPEATED),
        _Flag("--glow-timeout SECONDS", "How long model-compiler may take.", float),
        _Flag("--keep-onnx", "Keep what Glow was given, as NAME.glow.onnx."),
    ),
    *_panel(
        None, _Flag("--verify/--no-verify", "Compare the bundle with the model.", default=True)
    ),
    *PYBIND,
]


def taking(*declared: Parameter) -> Callable[[_Command], _Command]:
    """Give a command these flags, in place of its parameter `given`."""

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def gathering(**arguments: Any) -> None:
            command(given={flag.name: arguments.pop(flag.name) for flag in declared}, **arguments)

        parameters = [p for p in signature(command).parameters.values() if p.name != "given"]
        parameters += declared
        vars(gathering)["__signature__"] = Signature(parameters)
        gathering.__annotations__ = {p.name: p.annotation for p in parameters}
        return gathering

    return decorate

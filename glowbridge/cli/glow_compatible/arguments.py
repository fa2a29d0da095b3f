"""Parses the arguments of `glowbridge model-compiler` as LLVM's tools do.

A flag has one dash or two, and its value follows `=` or a space. A flag of Glow's that can't be
honoured is refused, never ignored.
"""

from collections.abc import Sequence

from glowbridge.core.errors import UsageError

# This maps each flag to its values, in the order given.
Arguments = dict[str, list[str]]

# These are the supported flags, each with the form of its value. A switch has None.
_FLAGS: dict[str, str | None] = {
    "model": "MODEL",
    "emit-bundle": "DIR",
    "network-name": "NAME",
    "main-entry-name": "NAME",
    "model-input": "NAME,TYPE,[1,3,224,224]",
    "onnx-define-symbol": "NAME,4",
    "onnx-export-rnn-states": None,
    "backend": "CPU",
    "bundle-api": "static|dynamic",
    "relocation-model": "static|pic",
    "target": "TRIPLE",
    "mcpu": "CPU",
    "mattr": "+FEATURE,-FEATURE",
    "mabi": "ABI",
    "float-abi": "default|soft|hard",
    "no-verify": None,  # Glow lacks this one, but a failed verification suggests it.
    "verbose": None,
    "version": None,
    "help": None,
}
_ALIASES = {"m": "model", "target-feature": "mattr", "h": "help"}
_REPEATABLE = ("model-input", "onnx-define-symbol", "mattr")
_SWITCH_VALUES = {"true": True, "1": True, "false": False, "0": False}
_QUANTIZING = (
    "load-profile",
    "dump-profile",
    "quantization-",
    "enable-channelwise",
    "enable-rowwise",
)


def usage() -> str:
    flags = [f"  -{name}={form}" if form else f"  -{name}" for name, form in _FLAGS.items()]
    return "\n".join(
        ["usage: glowbridge model-compiler -model=MODEL -emit-bundle=DIR [flags]", *flags]
    )


def parse_arguments(words: Sequence[str]) -> Arguments:
    """Return each flag's values. A switch has an empty list if it is on, and is absent if off."""
    arguments: Arguments = {}
    refused: list[str] = []
    pending = list(reversed(words))
    while pending:
        word = pending.pop()
        if not word.startswith("-"):
            # It may be the value of a flag that is refused anyway.
            if refused:
                continue
            raise UsageError(f"{word!r} follows no flag; name the model with -model=MODEL")
        name, has_value, value = word[1:].removeprefix("-").partition("=")
        name = _ALIASES.get(name, name)
        if name not in _FLAGS:
            refused.append(name)
        elif _FLAGS[name] is None:
            if has_value and value.lower() not in _SWITCH_VALUES:
                raise UsageError(f"-{name} takes true or false, not {value!r}")
            if not has_value or _SWITCH_VALUES[value.lower()]:
                arguments[name] = []
        else:
            value = pending.pop() if pending and not has_value else value
            _check_value(name, value, arguments)
            arguments.setdefault(name, []).append(value)
    if refused:
        raise _refusal(refused)
    return arguments


def _check_value(name: str, value: str, arguments: Arguments) -> None:
    form = str(_FLAGS[name])
    is_choice = "|" in form or name == "backend"
    if not value or (is_choice and value not in form.split("|")):
        raise UsageError(f"-{name}={value} can't be honoured; write -{name}={form}")
    if name in arguments and name not in _REPEATABLE:
        raise UsageError(f"-{name} is given twice; keep one")


def _refusal(names: Sequence[str]) -> UsageError:
    quantizes = any(name.startswith(_QUANTIZING) for name in names)
    reason = " It doesn't quantize from Glow's profiles." if quantizes else ""
    return UsageError(
        f"this stand-in can't honour {', '.join(f'-{name}' for name in names)}.{reason} Leave that "
        "out (-help lists the flags that it takes), or use Glow's own model-compiler"
    )

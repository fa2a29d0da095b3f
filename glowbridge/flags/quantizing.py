"""The flags that say how to quantize a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast, get_args

from numpy.typing import ArrayLike

from glowbridge.errors import UsageError
from glowbridge.options import Calibration, QuantizeMode, QuantizeOptions

CalibrationFlag = str | os.PathLike[str] | Mapping[str, ArrayLike] | None


def parse_quantize_flags(
    quantize: str | None,
    calibration: CalibrationFlag,
    keep_float: tuple[str, ...],
    int8_io: bool,
    accept_accuracy_loss: bool,
) -> QuantizeOptions | None:
    if quantize not in (None, *get_args(QuantizeMode)):
        raise UsageError(f"--quantize takes int8 or weights, not {quantize!r}")
    if int8_io and quantize != "int8":
        raise UsageError("--int8-io needs --quantize int8")
    if not all(isinstance(name, str) for name in keep_float):
        raise UsageError(f"--keep-float takes the names of layers, not {keep_float!r:.200}")
    if quantize is None:
        if calibration is not None or keep_float:
            flag = "--keep-float" if keep_float else "--calibration"
            raise UsageError(f"{flag} needs --quantize int8 or --quantize weights")
        if accept_accuracy_loss:
            raise UsageError("--accept-accuracy-loss needs --quantize int8 or --quantize weights")
        return None
    if quantize == "int8" and calibration is None:
        raise UsageError(
            "--quantize int8 needs --calibration DATA.npz, with samples of each input; "
            "--quantize weights needs none"
        )
    return QuantizeOptions(
        cast(QuantizeMode, quantize), _data(calibration), keep_float, int8_io, accept_accuracy_loss
    )


def _data(given: CalibrationFlag) -> Calibration | None:
    if given is None or isinstance(given, Mapping):
        return given
    if isinstance(given, str | os.PathLike):
        return Path(given)
    raise UsageError(
        "calibration takes a .npz file, or a mapping from each input's name to its samples, "
        f"not a {type(given).__name__}"
    )

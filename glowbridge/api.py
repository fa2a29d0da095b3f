"""The Python API."""

import logging
import os
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glowbridge import runtime
from glowbridge.errors import VerificationError
from glowbridge.flags import Assignments, CalibrationFlag, Names, parse_compile_flags
from glowbridge.limits import Size
from glowbridge.runtime import Bundle

if TYPE_CHECKING:
    import onnx
    import torch

_NOT_FLAGS = ("model", "example_inputs", "output", "no_verify")
_logger = logging.getLogger("glowbridge")


def compile(
    model: "str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module",
    example_inputs: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    shape: Assignments = None,
    dim: Assignments = None,
    const: Assignments = None,
    state: Assignments = None,
    no_state: bool = False,
    carry_state: Names = None,
    capacity: int | None = None,
    layout: str | None = None,
    signature: str | None = None,
    input_tensor: Names = None,
    output_tensor: Names = None,
    quantize: str | None = None,
    calibration: CalibrationFlag = None,
    keep_float: Names = None,
    int8_io: bool = False,
    accept_accuracy_loss: bool = False,
    module: str | None = None,
    module_arg: Assignments = None,
    trust_pickle: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
    split: str | None = None,
    unknown_token: str | None = None,
    start_token: str | None = None,
    end_token: str | None = None,
    pad_token: str | None = None,
    pad: str | None = None,
    truncate: str | None = None,
    text_input: Assignments = None,
    encoder: str | os.PathLike[str] | None = None,
    unroll: bool = False,
    target: str = "host",
    float_abi: str | None = None,
    optimize: str | None = None,
    max_ram: Size = None,
    max_flash: Size = None,
    cc: str | None = None,
    backend: str | None = None,
    model_compiler: str | os.PathLike[str] | None = None,
    glow_arg: Names = None,
    glow_timeout: float | None = None,
    keep_onnx: bool = False,
    pybind: bool = False,
    weights_text: bool = False,
    emit_source: bool = False,
    verify: bool = True,
    no_verify: bool = False,
) -> Bundle:
    """Compile and verify `model`, write its bundle into the folder `output`, and open it.

    The keywords are the flags of `glowbridge compile`. Without `output`, the bundle lies in a
    temporary folder for as long as the returned object lives. Notices, and the accuracy of a
    model that is quantized here, go to the `glowbridge` logger. A bundle that fails verification,
    or that quantizing takes below the accuracy limit, raises `VerificationError` and is not
    written.
    """
    keywords = {key: value for key, value in locals().items() if key not in _NOT_FLAGS}
    options, flags = parse_compile_flags(**keywords | {"verify": verify and not no_verify})

    from glowbridge.pipeline import compile_model  # Slow to import, and `load` has no use for it.

    with ExitStack() as cleanup:
        if output is None:
            output = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="glowbridge-"))
        made = compile_model(model, example_inputs, Path(output), options, flags, _logger.debug)
        verification = made.verification
        if verification.status == "failed":
            raise VerificationError(verification.summary)
        for note in verification.notes:
            _logger.info(note)
        for warning in (*made.manifest.notices, *verification.warnings):
            _logger.warning(warning)
        if accuracy := made.accuracy:
            _logger.info(accuracy.summary)
            for warning in accuracy.warnings:
                _logger.warning(warning)
        unexpected = flags.verify and verification.status == "unverified"
        _logger.log(logging.WARNING if unexpected else logging.INFO, verification.summary)

        bundle = runtime.load_if_runnable(Path(output, f"{made.manifest.name}.json"))
        weakref.finalize(bundle, cleanup.pop_all().close)
    return bundle


def load(path: str | os.PathLike[str]) -> Bundle:
    """Open the bundle in the folder `path`. This loads its machine code into the process.

    A bundle for another CPU runs under an emulator.
    """
    return runtime.load(path)

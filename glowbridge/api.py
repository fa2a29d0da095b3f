"""The Python API: `compile`, which runs the same pipeline as the command line, and `load`."""

import inspect
import logging
import os
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glowbridge import runtime
from glowbridge.core.errors import VerificationError
from glowbridge.core.notices import grouped_notices
from glowbridge.options import COMPILE_OPTIONS, parse_build_options, parse_model_options
from glowbridge.options.table import reject_unknown_keywords
from glowbridge.runtime import Bundle

if TYPE_CHECKING:
    import onnx
    import torch
    from torch.export import ExportedProgram

_logger = logging.getLogger("glowbridge")


def compile(
    model: "str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module | ExportedProgram",
    example_inputs: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    no_verify: bool = False,
    **options: Any,
) -> Bundle:
    """Compile and verify `model`, write its bundle into the folder `output`, and open it.

    `options` are the flags of `glowbridge compile`. Without `output`, the bundle lies in a
    temporary folder for as long as the returned object lives. Notices, and the accuracy of a
    model that is quantized here, go to the `glowbridge` logger. A bundle that fails verification,
    or that quantizing takes below the accuracy limit, raises `VerificationError` and is not
    written.
    """
    reject_unknown_keywords(options, COMPILE_OPTIONS, "compile")
    given = options | ({"verify": False} if no_verify else {})
    model_options, build = parse_model_options(**given), parse_build_options(**given)

    from glowbridge.pipeline import compile_model  # It is slow to import, and `load` can skip it.

    with ExitStack() as cleanup:
        if output is None:
            output = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="glowbridge-"))
        result = compile_model(
            model, example_inputs, Path(output), model_options, build, _logger.debug
        )
        verification = result.verification
        if verification.status == "failed":
            raise VerificationError(verification.summary)
        for note in verification.notes:
            _logger.info(note)
        notices, routine = result.manifest.notices, result.routine_notices
        for notice in grouped_notices(x for x in notices if x in routine):
            _logger.info(notice)
        for notice in grouped_notices(x for x in notices if x not in routine):
            _logger.warning(notice)
        for warning in verification.warnings:
            _logger.warning(warning)
        if accuracy := result.accuracy:
            _logger.info(accuracy.summary)
            for warning in accuracy.warnings:
                _logger.warning(warning)
        unexpected = build.verify and verification.status == "unverified"
        _logger.log(logging.WARNING if unexpected else logging.INFO, verification.summary)

        bundle = runtime.load_if_runnable(Path(output, f"{result.manifest.name}.json"))
        weakref.finalize(bundle, cleanup.pop_all().close)
    return bundle


# This lets `help` and editors list the options.
vars(compile)["__signature__"] = inspect.signature(compile).replace(
    parameters=[
        *list(inspect.signature(compile).parameters.values())[:-1],
        *(option.parameter() for option in COMPILE_OPTIONS),
    ]
)


def load(path: str | os.PathLike[str], *, threads: int = 1) -> Bundle:
    """Open the bundle in the folder `path`. This loads its machine code into the process.

    A bundle for another CPU runs under an emulator. One that was compiled with `--threads` shares
    its large layers among up to `threads` threads, of which the calling one is the first.
    """
    return runtime.load(path, threads=threads)

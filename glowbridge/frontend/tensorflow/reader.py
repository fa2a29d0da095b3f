"""Converts and runs a TensorFlow model through a worker process.

TensorFlow logs from C++ and aborts on some damaged files, and the names that tf2onnx makes depend
on a global counter and on the order of sets. A fresh process with a fixed hash seed avoids all
three problems.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from glowbridge.core.errors import GlowbridgeError, ToolError
from glowbridge.frontend.formats import Format
from glowbridge.frontend.onnx_model import name_examples
from glowbridge.graph.source import InnerTensors, Source
from glowbridge.options import ModelOptions

_WORKER = "glowbridge.frontend.tensorflow.worker"


def from_tensorflow_file(
    path: Path, kind: Format, examples: object, options: ModelOptions
) -> Source:
    """Converts the file. The worker stays alive, to run the original model for verification."""
    worker = _Worker(path)
    content, dropped, results, notices = worker.request(path, kind, options)
    proto = onnx.load_model_from_string(content)
    return Source(
        proto,
        path.stem,
        "tensorflow",
        name_examples(proto, examples),
        run_original=partial(worker.request, "run"),
        notices=notices,
        dropped_inputs=dropped,
        inner_tensors=InnerTensors(results, partial(worker.request, "run_with_overrides")),
    )


class _Worker:
    """The worker process, which is stopped when this object is collected."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # oneDNN's kernels round differently from one CPU to the next.
            env={**os.environ, "PYTHONHASHSEED": "0", "TF_ENABLE_ONEDNN_OPTS": "0"},
        )
        weakref.finalize(self, _stop, self._process)

    def request(self, *arguments: object) -> Any:
        """Sends a pickled request and returns the answer, or raises the error that came back."""
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump(arguments, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise ToolError(
                f"TensorFlow stopped with status {self._process.wait()} on {self._path}. "
                "The file may be damaged: download or export it again"
            ) from error
        if isinstance(answer, GlowbridgeError):
            raise answer
        return answer


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()

"""The subprocess that imports TensorFlow. It exchanges pickles with `reader.py` over its pipes.

The first request names a file, and is answered with its ONNX conversion. Each later request calls a
method of the model, to run it.
"""

import os
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from glowbridge.core.errors import GlowbridgeError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.formats import Format
from glowbridge.options import ModelOptions

if TYPE_CHECKING:
    from glowbridge.frontend.tensorflow.frozen_graph import FrozenGraph
    from glowbridge.frontend.tensorflow.tflite import LiteModel

_OPSET = 17


def _open(path: Path, kind: Format, options: ModelOptions) -> "FrozenGraph | LiteModel":
    with wrap_errors("TensorFlow can't be imported", "Run: pip install 'glowbridge[tensorflow]'"):
        from glowbridge.frontend.tensorflow.frozen_graph import FrozenGraph
        from glowbridge.frontend.tensorflow.tflite import LiteModel
    with wrap_errors(f"TensorFlow can't read {path}", "Download or export it again"):
        return (LiteModel if kind is Format.TFLITE else FrozenGraph)(path, options)


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    def answer(content: object) -> None:
        pickle.dump(content, answers)
        answers.flush()

    path, kind, options = pickle.load(requests)
    try:
        model = _open(path, kind, options)
        remedy = "Pre- and post-processing can be cut off with --input-tensor or --output-tensor"
        with wrap_errors(f"tf2onnx can't convert {path}", remedy):
            proto = model.convert(_OPSET)
    except GlowbridgeError as error:
        answer(error)
        return
    proto.graph.name, proto.graph.doc_string = path.stem, ""  # Both would hold a temporary path.
    contents = proto.SerializeToString(deterministic=True)
    answer((contents, model.dropped_inputs, frozenset(model.results), model.notices))
    while True:
        method, *arguments = pickle.load(requests)
        try:
            with wrap_errors(f"TensorFlow fails to run {path}"):
                answer(getattr(model, method)(*arguments))
        except GlowbridgeError as error:
            answer(error)


if __name__ == "__main__":
    # Standard output is kept for the answers, and what libraries print goes to standard error.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as pipe:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        _serve(sys.stdin.buffer, pipe)

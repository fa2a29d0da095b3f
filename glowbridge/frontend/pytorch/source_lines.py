"""Finds the line of the user's code behind an exception or an exported layer.

These lines are only for messages. They hold paths, so they are kept out of the ONNX model.
"""

import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from traceback import FrameSummary

import onnx_ir as ir
import torch

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_FRAMEWORKS = (Path(torch.__file__).parent, Path(__file__).parents[2])  # torch and glowbridge
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def describe_line(frame: FrameSummary) -> str:
    """Returns `FILE:LINE`, which editors and terminals can open."""
    path = Path(frame.filename)
    with suppress(ValueError, OSError):
        path = path.relative_to(Path.cwd())
    return f"{path}:{frame.lineno}"


def layer_lines(graph: ir.Graph) -> dict[str, str]:
    """Maps the names of the dynamo exporter's nodes to the lines that they came from."""
    traces = {
        str(node.name): node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
        for node in graph.all_nodes()
    }
    frames = {trace: _innermost(_parse(trace)) for trace in set(traces.values())}
    return {name: describe_line(x) for name, trace in traces.items() if (x := frames[trace])}


def failing_line(error: BaseException) -> FrameSummary | None:
    """The user's line that raised `error`, or that made the operator at which the export failed."""
    for cause in reversed(list(causes(error))):
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        # The exporter's passes run after `forward`, and call the operator that they are at `node`.
        nodes = (frame.f_locals.get(name) for frame in frames for name in ("node", "n"))
        for node in reversed([node for node in nodes if isinstance(node, torch.fx.Node)]):
            if found := _innermost(_parse(node.meta.get("stack_trace") or "")):
                return found
        summaries = traceback.extract_tb(cause.__traceback__)
        first = next((n for n, x in enumerate(summaries) if x.name == "_call_impl"), len(summaries))
        if found := _innermost(summaries[first:]):  # PyTorch's `_call_impl` calls `forward`.
            return found
    return None


def calling_line() -> str:
    """Describes the user's line that is running now."""
    frame = _innermost(traceback.extract_stack())
    return describe_line(frame) if frame else "forward"


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, and then each error that it was raised from."""
    yield error
    if error.__cause__ is not None:
        yield from causes(error.__cause__)


def _parse(stack_trace: str) -> list[FrameSummary]:
    found = _FRAME.findall(stack_trace)
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in found]


def _innermost(frames: Iterable[FrameSummary]) -> FrameSummary | None:
    return next((x for x in reversed(list(frames)) if _is_model_code(Path(x.filename))), None)


def _is_model_code(path: Path) -> bool:
    is_generated = path.name.startswith("<") and not path.name.startswith("<ipython")
    is_standard = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    return not (is_generated or is_standard or any(map(path.is_relative_to, _FRAMEWORKS)))

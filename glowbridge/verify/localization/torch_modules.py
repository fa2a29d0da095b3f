"""Matches the results of a PyTorch model's submodules with the tensors of its ONNX export.

This localizes a fault in the export. The export's layers are named `path.of.module/Operator`, so a
tensor that is read outside the module that made it is one of that module's results.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from glowbridge.core.arrays import Array
from glowbridge.verify.localization.bisection import Layer


def module_results(layers: Mapping[str, Layer], run: Callable[[], Any]) -> dict[str, list[Array]]:
    """Map each tensor that leaves a module to all the arrays that the module returns in `run`."""
    returned = _record(run)
    results = {}
    for reader in layers.values():
        for name in filter(layers.__contains__, reader.operands):
            path = _path(layers[name])
            if path in returned and not f"{_path(reader)}.".startswith(f"{path}."):
                results[name] = returned[path]
    return results


def _path(layer: Layer) -> str:
    return layer.name.rpartition("/")[0]


def _record(run: Callable[[], Any]) -> dict[str, list[Array]]:
    """Call `run` with a forward hook, and return each submodule's results by its path."""
    torch = sys.modules.get("torch")  # If the model is a PyTorch one, torch is already imported.
    if torch is None:
        return {}
    returned: dict[Any, list[Array]] = defaultdict(list)
    finished = []

    def keep(module: Any, _arguments: Any, result: Any) -> None:
        finished.append(module)
        pending = [result]
        while pending:
            item = pending.pop()
            if isinstance(item, Mapping | tuple | list):
                pending += item.values() if isinstance(item, Mapping) else item
            elif isinstance(item, torch.Tensor):
                returned[module].append(item.numpy(force=True).copy())

    with torch.nn.modules.module.register_module_forward_hook(keep):
        run()
    # The outermost module finishes last.
    members = finished[-1].named_modules() if finished else ()
    return {path: returned[module] for path, module in members if path and module in returned}

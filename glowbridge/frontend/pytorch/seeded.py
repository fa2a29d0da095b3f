"""Makes an eager module draw the noise that its bundle does, so that their outputs can be compared.

The module's random calls are numbered in order, as the random layers of its export are.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glowbridge.graph import noise

_aten = torch.ops.aten
_UNIFORM = (_aten.rand, _aten.rand_like, _aten.uniform, _aten.uniform_)
_INTEGER = (_aten.randint, _aten.randint_like)
_NORMAL = (_aten.randn, _aten.randn_like, _aten.normal, _aten.normal_, _aten.normal_functional)
_BERNOULLI = (_aten.bernoulli, _aten.bernoulli_)
_RANDOM = (*_UNIFORM, *_INTEGER, *_NORMAL, *_BERNOULLI)


def unused_draws(graph: torch.fx.Graph) -> frozenset[int]:
    """Returns the positions, among the random calls, of those that the ONNX export drops."""
    draws = [n.name for n in graph.nodes if getattr(n.target, "overloadpacket", None) in _RANDOM]
    if not draws:
        return frozenset()
    pruned = copy.deepcopy(graph)
    pruned.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    kept = {node.name for node in pruned.nodes}
    return frozenset(position for position, name in enumerate(draws) if name not in kept)


class SeededNoise(TorchDispatchMode):
    """Overwrites the result of each random operator with the bundle's numbers for `seed`."""

    def __init__(self, seed: int, unused: Collection[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed, self._unused, self._calls = seed, unused, 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, kind = func(*args, **(kwargs or {})), func.overloadpacket
        if kind not in _RANDOM:
            return result
        stream = sum(call not in self._unused for call in range(self._calls))
        self._calls += 1
        generate = noise.normal if kind in _NORMAL else noise.uniform
        values = torch.from_numpy(generate(self._seed, stream, result.shape))
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if kind in _NORMAL:
            values = values * given.get("std", 1) + given.get("mean", 0)
        elif kind in _BERNOULLI:
            values = values < given.get("p", args[0] if kind is _aten.bernoulli else 0.5)
        elif kind in _INTEGER:  # The export rounds in float32.
            low = given.get("low", 0)
            values = (values.float() * (given["high"] - low) + low).floor()
        else:
            low = given.get("from", 0)
            values = values * (given.get("to", 1) - low) + low
        return result.copy_(values)

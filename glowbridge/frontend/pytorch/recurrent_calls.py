"""Chooses how a program's recurrent layers are exported, from the way that it calls them."""

from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from glowbridge.frontend.pytorch.recurrent import CELLS, RNNS, Translations, projected_lstms

_aten = torch.ops.aten
_ZEROS = (_aten.zeros.default, _aten.new_zeros.default, _aten.zeros_like.default)


class RecurrentCalls:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = list(program.graph.nodes)
        self._projected = [node for node in nodes if _is_projected_lstm(node)]
        cells = [node for node in nodes if node.target in CELLS]
        calls = Counter(node.args[3] for node in cells)  # by their recurrent weights
        varying = _varying(program)
        # Lifting such a start would carry the state of the loop's first step, not of its last.
        self._has_loop_from_constant = any(
            calls[node.args[3]] > 1 and varying.isdisjoint(_starts(node)) for node in cells
        )

    def translations(self) -> Translations:
        table = RNNS if self._has_loop_from_constant else RNNS | CELLS
        if not self._projected:
            return table
        starts = (start for node in self._projected for start in _starts(node))
        return table | projected_lstms(all(start.target in _ZEROS for start in starts))

    def notices(self) -> list[str]:
        if not self._has_loop_from_constant:
            return []
        return [
            "forward calls a recurrent cell in a loop from a constant state, so the cell starts "
            "afresh in every step. To carry its state, pass it to forward and return it."
        ]


def _starts(node: Node) -> list[Node]:
    state: Any = node.args[1]
    return [state] if isinstance(state, Node) else list(state)


def _is_projected_lstm(node: Node) -> bool:
    if node.target is not _aten.lstm.input:
        return False
    h, c = (start.meta["val"].shape for start in _starts(node))
    return bool(h != c)


def _varying(program: torch.export.ExportedProgram) -> set[Node]:
    """The nodes whose values depend on the inputs' values, and not only on their shapes."""
    varying: set[Node] = set()
    for node in program.graph.nodes:
        operator = getattr(node.target, "__name__", "").partition(".")[0]
        is_filled = operator.startswith("new_") or operator.endswith("_like")
        reads_input = not is_filled and not varying.isdisjoint(node.all_input_nodes)
        if reads_input or node.name in program.graph_signature.user_inputs:
            varying.add(node)
    return varying

"""What the reports say of a quantized model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from glowbridge.cli.terminal import print_line, print_table
from glowbridge.core.strings import listing

if TYPE_CHECKING:
    from glowbridge.bundle.compiled import FloatLayer
    from glowbridge.quantize import Accuracy

_MAX_LISTED = 12


def print_accuracy(accuracy: Accuracy) -> None:
    print_line(accuracy.heading, "bold")
    outputs = [(output.name, output.top1, output.snr) for output in accuracy.outputs]
    print_table(("output", "top-1 agreement", "signal-to-noise"), outputs, numbers=2)
    if worst := accuracy.worst:
        # Names come last, since a converter's can fill the line.
        rows = [(f"{loss.snr_db:.1f} dB", loss.operator, loss.layer) for loss in worst]
        print_table(("quantized alone", "operator", "layers that lose most"), rows)
    for warning in accuracy.warnings:
        print_line(f"warning: {warning}", "yellow")


def print_float_layers(layers: Sequence[FloatLayer]) -> None:
    """Many are grouped by their operator and reason. `--json` lists them all."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for found in layers:
        apart = found.layer if len(layers) <= _MAX_LISTED else ""
        groups.setdefault((found.operator, found.reason, apart), []).append(found.layer)
    rows = [(operator, why, listing(names, most=2)) for (operator, why, _), names in groups.items()]
    if rows:
        print_table(("left in float", "because", "layer"), rows)

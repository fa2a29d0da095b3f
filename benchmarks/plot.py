"""Draws the SVG bar chart for `suite.py --plot`.

The axis is logarithmic, so a slowdown is as long as an equal speed-up.
"""

import math
from collections.abc import Mapping, Sequence
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP = 720, 130, 50, 40
_BAR, _GAP = 11, 8
_COLOURS = ("#1f6fb2", "#e08a1e")


def speedup_plot(speedups: Mapping[str, Sequence[float]], series: Sequence[str]) -> str:
    """Return an SVG file with one bar for each series of each model."""
    logs = [math.log2(ratio) for ratios in speedups.values() for ratio in ratios]
    low, high = math.floor(min(*logs, -1)), math.ceil(max(*logs, 1))
    pitch = len(series) * _BAR + _GAP
    bottom = _TOP + pitch * len(speedups)

    def x_of(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT)

    parts = [_box(0, 0, _WIDTH, bottom + 28, "white")]
    for index, title in enumerate(series):
        x = _LEFT + 220 * index
        parts += [_box(x, 12, _BAR, _BAR, _COLOURS[index]), _text(x + 16, 22, f"speed {title}")]
    for ratio in (2.0**power for power in range(low, high + 1)):
        colour = "#333" if ratio == 1 else "#ddd"
        parts.append(_box(x_of(ratio) - 0.5, _TOP - 6, 1, bottom - _TOP + 6, colour))
        parts.append(_text(x_of(ratio), bottom + 16, f"{ratio:g}x", "middle"))
    for row, (name, ratios) in enumerate(speedups.items()):
        top = _TOP + row * pitch
        parts.append(_text(_LEFT - 12, top + pitch / 2, name, "end"))
        for index, ratio in enumerate(ratios):
            (start, end), y = sorted((x_of(1), x_of(ratio))), top + index * _BAR
            parts.append(_box(start, y, end - start, _BAR - 1, _COLOURS[index]))
            parts.append(_text(end + 4, y + _BAR - 2, f"{ratio:.2f}", size=10))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    place = f'x="{x:.1f}" y="{y:g}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}">{escape(words)}</text>'

"""The monitor's small drawings, as inline SVG and HTML."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from multigpu.notebook.markup import Html, tag
from multigpu.notebook.watcher import SAMPLES
from multigpu.runtime.monitoring.telemetry import Curve, Drawing

_MAP_PIXELS, _MOST_BLOCK_ROWS = 150, 24
_CURVE_PIXELS, _LABEL_PIXELS, _DEEPEST = (220, 110), 36, -20
_HUES = 210, 32, 150, 275, 185, 335, 80, 240


def colour(number: int) -> str:
    """At a lightness that shows on white and on black. Later hues are a golden angle apart."""
    hue = _HUES[number] if number < len(_HUES) else 137.5 * number % 360
    return f"hsl({hue:.0f} 66% 53%)"


def bar(share: float | None, kind: str = "") -> Html:
    if share is None:
        return tag("span", f"mg-bar mg-unknown {kind}")
    return tag("span", f"mg-bar {kind}", tag("i", "", style=f"width:{min(max(share, 0), 1):.1%}"))


def sparkline(values: Sequence[float | None], top: float) -> Html:
    """The newest value is at the right edge. Unknown ones are left out."""
    points = [
        (SAMPLES - len(values) + i, 19 - 18 * min(max(value, 0) / (top or 1), 1))
        for i, value in enumerate(values)
        if value is not None
    ]
    line = " ".join(f"{x},{y:.1f}" for x, y in points)
    area = f'<polygon points="{points[0][0]},20 {line} {points[-1][0]},20"/>' if points else ""
    return Html(
        f'<svg class="mg-spark" viewBox="0 0 {SAMPLES - 1} 20" preserveAspectRatio="none" '
        f'aria-hidden="true">{area}<polyline points="{line}"/></svg>'
    )


def matrix_map(drawing: Drawing, colours: Mapping[str, str]) -> Html:
    """Draw each tile in its owner's colour: solid where it is final, and pale elsewhere."""
    (rows, columns), edges, block, workers, lower, finished = drawing
    # A very tall or wide matrix would be a line.
    across, down = (_MAP_PIXELS * max(side / max(rows, columns), 0.25) for side in (columns, rows))
    # Tiles too small to see would only make the page large, so the pattern is drawn coarser.
    block *= math.ceil(rows / block / _MOST_BLOCK_ROWS)
    shapes, over = [], finished == drawing.panels
    for j, (left, right) in enumerate(pairwise(edges)):
        top = left if lower else 0
        final = rows if j < finished or over else max(top, edges[finished])
        cuts = sorted({top, final, rows, *(i for i in range(0, rows, block) if i > top)})
        for start, stop in pairwise(cuts):
            owners = workers[start // block % len(workers)]
            fill = colours.get(owners[j % len(owners)], "gray")
            opacity = 1 if start < final else 0.6 if j == finished else 0.3
            x, y = left * across / columns, start * down / rows
            width, height = (right - left) * across / columns, (stop - start) * down / rows
            shapes.append(
                f'<rect x="{x:.2f}" y="{y:.2f}" width="{width - 0.7 * (width > 4):.2f}" '
                f'height="{height:.2f}" fill="{fill}" opacity="{opacity}"/>'
            )
    size = f'width="{across:.0f}" height="{down:.0f}" role="img" aria-label="map of the matrix"'
    return Html(f'<svg class="mg-matrix" {size}>{"".join(shapes)}</svg>')


def residual_curve(curve: Curve) -> Html:
    """On a logarithmic scale, with the target as a dashed line."""

    def level(residual: float) -> float:
        return math.log10(max(residual, 10.0**_DEEPEST))

    pairs = zip(curve.iterations, curve.residuals, strict=True)
    points = [(at, level(residual)) for at, residual in pairs if math.isfinite(residual)]
    levels = [0, level(curve.target), *(y for _, y in points)]
    (width, height), top = _CURVE_PIXELS, math.ceil(max(levels))
    bottom = min(math.floor(min(levels)), top - 1)

    def down(y: float) -> str:
        return f"{6 + (height - 12) * (top - y) / (top - bottom):.1f}"

    step = (width - _LABEL_PIXELS - 2) / max(curve.iterations[-1], 1)
    line = " ".join(f"{_LABEL_PIXELS + at * step:.1f},{down(y)}" for at, y in points)
    labels = "".join(
        f'<text x="{_LABEL_PIXELS - 4}" y="{down(y)}">1e{y}</text>' for y in (top, bottom)
    )
    aim = down(level(curve.target))
    return Html(
        f'<svg class="mg-curve" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" '
        f'aria-label="residual by iteration">{labels}'
        f'<line x1="{_LABEL_PIXELS}" x2="{width}" y1="{aim}" y2="{aim}"/>'
        f'<polyline points="{line}"/></svg>'
    )

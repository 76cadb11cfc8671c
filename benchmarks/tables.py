"""Writing the results into docs/performance.md, between its markers."""

from __future__ import annotations

import json
import re
from pathlib import Path

from benchmarks.harness import RESULTS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def _cells(line: dict) -> dict[str, str]:
    seconds, peer = line["median_seconds"], line.get("peer")
    cells = {"work": line["work"], "ms": _milliseconds(seconds)}
    if "flops" in line:
        cells["TFLOP/s"] = f"{line['flops'] / seconds / 1e12:.1f}"
    if "bytes" in line:
        cells["TB/s"] = f"{line['bytes'] / seconds / 1e12:.2f}"
    cells["error"] = "" if line["error"] is None else f"{line['error']:.0e}"
    if peer:
        cells["peer"], cells["its ms"] = peer["name"], _milliseconds(peer["median_seconds"])
        cells["its error"] = "" if peer["error"] is None else f"{peer['error']:.0e}"
        cells["speed ÷ peer's"] = f"{peer['median_seconds'] / seconds:#.3g}".rstrip(".")
    if "note" in line:
        cells["extra"] = line["note"]
    return cells


def table(suite: str) -> str:
    results = json.loads((RESULTS / f"{suite}.json").read_text())
    listed = [line for line in results["rows"] if not line.get("unlisted")]
    rows = [line.get("cells") or _cells(line) for line in listed]
    columns = list(dict.fromkeys(name for cells in sorted(rows, key=len)[::-1] for name in cells))
    lines = [
        columns,
        ["---"] * len(columns),
        *([c.get(name, "") for name in columns] for c in rows),
    ]
    caption = f"`python -m benchmarks {suite}`, on {results['machine']['device']}:\n\n"
    return caption + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def updated_page() -> str:
    pattern = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: m[1] + table(m[2]) + m[3], PAGE.read_text(), flags=re.DOTALL)

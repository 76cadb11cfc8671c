import json

from benchmarks import projection
from benchmarks.harness import RESULTS


def test_the_replay_of_today_s_plans_is_near_the_measured_runs_and_is_what_is_published():
    rows = list(projection.check())
    assert len(rows) == 6
    assert all(0.8 <= row["ratio"] <= 1.2 for row in rows)
    published = json.loads((RESULTS / "projection_check.json").read_text())["rows"]
    assert [row["cells"] for row in rows] == [row["cells"] for row in published]

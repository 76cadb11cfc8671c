import inspect
import json

import pytest

import multigpu as mg
from benchmarks import growth, tables
from benchmarks.growth_cases import IN_PROCESS, ON_WORKERS, Operands


def entry_points():
    """The public functions, and the classes' methods. Errors and plain results do no work."""
    for prefix, package in (("", mg), ("sparse.", mg.sparse)):
        for name in package.__all__:
            value = getattr(package, name)
            if not inspect.isclass(value):
                yield from [prefix + name] * callable(value)
                continue
            for member, _ in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_") and member != "close":
                    yield f"{prefix}{name}.{member}"


def test_every_public_entry_point_has_a_case():
    covered = {name.split(",")[0] for cases in (*IN_PROCESS.values(), ON_WORKERS) for name in cases}
    wanted = set(entry_points())
    assert {"solve", "LU.rcond", "sparse.ilu0"} < wanted
    assert wanted - covered == set()


def test_quadratic_memory_shows_in_the_manual_which_lists_only_the_steepest(tmp_path, monkeypatch):
    def allocating(power):
        return lambda d: lambda: bytes(2**18 * round(d.scale**power) + d.cut(vector).size)

    vector = Operands(tmp_path, 0.01).vector()
    cases = {"linear": allocating(1), "quadratic": allocating(2)}
    rows = list(growth._family("some", cases, Operands(tmp_path), 2))
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    (tmp_path / "growth.json").write_text(json.dumps({"machine": {"device": "a"}, "rows": rows}))
    found = {(row.get("work"), row.get("grown")): row.get("growth") for row in rows}
    assert found["linear", "entries"]["peak_bytes"] == pytest.approx(10, rel=0.1)
    assert found["quadratic", "entries"]["peak_bytes"] == pytest.approx(100, rel=0.1)
    _, _, entries, _ = tables.table("growth").splitlines()[2:]
    assert entries.endswith("× (quadratic) |")

import csv
import json

import dask.array as da
import pytest
from matplotlib.figure import Figure

import multigpu as mg
from multigpu.cli.main import main
from multigpu.notebook.scaling import Scaling, _row
from tests.notebook.fakes import metrics
from tests.support import random


def test_each_count_is_prepared_once_and_runs_on_its_own_workers(team):
    prepared, used = [], []

    def job(count):
        prepared.append(count)
        a = mg.asarray(random((32, 32)))

        def call():
            with mg.trace() as t:
                mg.LU(a, block=8)
            used.append(t.to_frame().worker.nunique())

        return call

    frame = mg.scaling(job, workers=[2, 1], repeats=2).to_frame()
    assert (prepared, used) == ([1, 2], [1, 1, 1, 2, 2, 2])
    assert ((frame.least <= frame.seconds) & (frame.seconds <= frame.most)).all()
    assert frame.device[0] == team.devices[0]["device"]
    assert "numpy" in frame.versions[0]
    assert list(frame.speedup.isna()) == list(frame.shared)


def test_a_lazy_result_is_computed_within_the_time(team):
    def fails(x):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        mg.scaling(lambda n: lambda: {"x": [da.ones(2).map_blocks(fails, dtype=float)]})


def test_work_that_never_reaches_the_workers_is_pointed_out(team):
    with pytest.warns(UserWarning, match="nothing on the workers"):
        mg.scaling(lambda n: lambda: mg.LU(random((4, 4))), workers=[1], repeats=1)


def measured(seconds, weak=False, **options):
    rows = [_row(list(metrics(n, **options).values()), [t, t, 2 * t]) for n, t in seconds.items()]
    return Scaling(rows, weak, "Python")


def test_speedup_and_efficiency():
    strong, weak = measured({2: 8, 4: 5}).to_frame(), measured({1: 8, 4: 10}, weak=True).to_frame()
    assert (list(strong.speedup), list(strong.efficiency)) == ([1, 1.6], [1, 0.8])
    assert (list(weak.speedup), list(weak.efficiency)) == ([1, 3.2], [1, 0.8])


def test_sharing_a_gpu_is_never_a_speedup():
    result = measured({1: 8, 2: 4}, per_gpu=2)
    frame, ax = result.to_frame(), result.plot(Figure().subplots())
    assert list(frame.label) == ["1 GPU", "2 workers sharing 1 GPU"]
    assert frame.loc[1, ["speedup", "efficiency"]].isna().all()
    assert "sharing" in repr(result) and "sharing" in result._repr_html_()
    assert ax.get_ylabel().startswith("relative speed")
    assert any("not a speed-up" in text.get_text() for text in ax.get_legend().texts)


def test_the_file_keeps_text_as_text(tmp_path):
    result = measured({1: 8, 2: 4}, device='=HYPERLINK("x", "$a$, b")')
    result.save(tmp_path / "scaling.csv")
    with (tmp_path / "scaling.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[1]["device"], rows[1]["speedup"]) == ('\'=HYPERLINK("x", "$a$, b")', "2.0")
    with pytest.raises(FileExistsError):
        result.save(tmp_path / "scaling.csv")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workers": [1, 99]}, ValueError, "from 1 to the cluster's"),
        ({"workers": []}, ValueError, "from 1 to the cluster's"),
        ({"workers": 2}, TypeError, "list of counts"),
        ({"repeats": 0}, ValueError, "repeats"),
        ({}, TypeError, "must return the call"),
    ],
)
def test_bad_input(team, options, error, message):
    with pytest.raises(error, match=message):
        mg.scaling(lambda n: None, **options)


def test_the_command(backend, tmp_path, capsys):
    table, picture = tmp_path / "out.csv", tmp_path / "out.png"
    given = ["scale", "lu", "-n", "64", "--workers", "2", "--backend", backend, "--repeats", "1"]
    given += ["--weak", "--json", "-o", str(table), "--plot", str(picture)]
    assert main(given) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["workers"], row["scaling"]) for row in rows] == [(1, "weak"), (2, "weak")]
    assert table.read_text().startswith("workers,") and picture.read_bytes().startswith(b"\x89PNG")
    assert main(given) == 2
    assert "--overwrite" in capsys.readouterr().err

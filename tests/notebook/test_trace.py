import json
import os
import signal
import socket
from itertools import groupby, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

import multigpu as mg
from multigpu.backend.protocol import Span
from multigpu.notebook.trace import _clock_offsets
from multigpu.runtime.monitoring.telemetry import Label, Recorder, Work
from tests.support import definite, random


def test_a_trace_holds_its_block_and_nothing_else(place):
    a = place.put(definite(96))
    mg.LU(a, block=16)
    with mg.trace() as t:
        mg.Cholesky(a, block=16)
    mg.QR(a, block=16)
    frame = t.to_frame()
    assert set(frame.operation) - {"transfer"} == {"cholesky"}
    assert frame.flops.sum() == pytest.approx(96**3 / 3)
    panels = frame[frame.task == "panel"]
    assert list(panels.step) == list(range(6))
    assert (panels.start.to_numpy()[1:] >= panels.end.to_numpy()[:-1] - 1e-3).all()
    assert frame.start.min() == 0 and (frame.seconds >= 0).all()
    workers = len(place.cluster.devices) if place.cluster else 1
    assert frame.worker.nunique() == workers
    assert (frame[frame.stream == "transfers"].bytes.sum() > 0) == (workers > 1)
    streams = {"main", "panel", "update 1", "update 2"} if place.on_gpu else {"main"}
    assert set(frame.stream) - {"transfers"} <= streams
    assert set(panels.stream) == {"panel" if place.on_gpu else "main"}


def test_a_task_that_a_shared_gpu_dates_too_early_follows_its_streams_last():
    recorder = Recorder()
    for started, span in (
        (100, Span("panel", 1, 5)),
        (102, Span("panel", 1, 2)),
        (102, Span("update 1", 1, 2)),
    ):
        recorder.add(Label("lu"), "step", started, Work(), SimpleNamespace(spans=[span].copy))
    spans = [task["spans"][0] for task in recorder.read()[1]]
    assert [(span["start"], span["end"]) for span in spans] == [(1, 5), (3, 4), (1, 2)]


def test_broadcasts_show_their_bytes(square):
    with mg.trace() as t:
        mg.Cholesky(mg.asarray(definite(64), chunks=(64, 16)), block=16)
    frame = t.to_frame()
    # Each of the 6 tiles under the diagonal goes once along its row, and once down a column.
    assert frame[frame.task == "broadcast"].bytes.sum() == 6 * 2 * 16 * 16 * 8
    assert set(frame.task) >= {"load", "panel", "broadcast", "update", "keep"}
    assert frame.flops.sum() == pytest.approx(64**3 / 3)


def test_single_calls_and_nested_traces(here):
    with mg.trace() as outer:
        mg.expm(here.put(random((5, 3, 3))))
        with mg.trace() as inner:
            mg.LU(here.put(random((9, 9))))
    assert list(inner.to_frame().operation) == ["lu"]
    assert list(outer.to_frame().operation) == ["expm", "lu"]


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda a: mg.cholesky(a), "cholesky/whole extract/extract"),
        (lambda a: mg.Cholesky(a).logdet(), "cholesky/whole summary/summarize"),
        (lambda a: mg.solve(a, a[0]), "lu/whole solve/start solve/advance solve/result"),
        (lambda a: mg.qr(a), "qr/load qr/panel solve/advance extract/extract"),
        (lambda a: mg.matmul(a, a), "matmul/partial"),
    ],
)
def test_dense_tasks_keep_their_names(no_cluster, call, names):
    with mg.trace() as t:
        call(definite(24))
    frame = t.to_frame()
    assert set(frame.operation + "/" + frame.task) >= set(names.split())


def test_the_file_is_a_chrome_trace_and_the_plot_has_every_lane(team, tmp_path):
    with mg.trace() as t:
        mg.LU(mg.asarray(random((96, 96)), chunks=24), block=16)
    t.save(tmp_path / "run.json")
    records, frame = json.loads((tmp_path / "run.json").read_text())["traceEvents"], t.to_frame()
    slices = sorted((r["tid"], r["ts"], r["dur"]) for r in records if r["ph"] == "X")
    assert len(slices) == len(frame)
    for _, own in groupby(slices, lambda s: s[0]):  # Perfetto drops slices that overlap
        assert all(a[1] + a[2] <= b[1] for a, b in pairwise(own))
    named = {r["tid"] for r in records if r["name"] == "thread_name"}
    assert named == {tid for tid, *_ in slices}
    with pytest.raises(FileExistsError):
        t.save(tmp_path / "run.json")
    t.save(str(tmp_path / "run.json"), overwrite=True)
    ax = t.plot(Figure().subplots())
    assert len(ax.get_yticks()) == len(frame.groupby(["worker", "stream"]))


def test_empty_unfinished_and_failed_blocks(no_cluster, tmp_path):
    with mg.trace() as t, pytest.raises(ValueError, match="once its block has ended"):
        t.to_frame()
    assert t.to_frame().empty
    assert not t.plot(Figure().subplots()).collections
    with pytest.raises(ValueError, match=r"\.json"):
        t.save(tmp_path / "run.txt")
    with pytest.raises(mg.SingularMatrixError), mg.trace() as t:
        mg.solve(np.ones((2, 2)), [1, 1])
    assert "lu" in set(t.to_frame().operation)


def test_a_trace_that_overflows_says_so(no_cluster, monkeypatch):
    monkeypatch.setattr("multigpu.notebook.trace.HISTORY", 3)
    with pytest.warns(UserWarning, match="last 3 tasks"), mg.trace():
        mg.LU(np.eye(4), block=1)


def test_a_cluster_may_start_and_close_inside_the_block(backend):
    with mg.trace() as t, mg.start(1, backend=backend):
        mg.LU(mg.asarray(random((9, 9))))
    assert "lu" in set(t.to_frame().operation)


def test_a_lost_worker_takes_only_its_own_tasks_along(backend):
    with mg.start(2, backend=backend) as cluster:
        pid = cluster.client.run(os.getpid)[cluster.devices[1]["address"]]
        with pytest.warns(UserWarning, match="worker 1, which"), mg.trace() as t:
            mg.LU(mg.asarray(random((16, 16))), block=4).close()
            os.kill(pid, signal.SIGKILL)
    assert "0" in set(t.to_frame().query("task == 'panel'").worker)


def test_only_clocks_that_surely_differ_are_shifted():
    def answer(host, at, between):
        return {"host": host, "time": at, "between": between}

    here = socket.gethostname()
    answers = [
        answer(here, 9, (0, 1)),
        answer("a", 0.9, (0, 1)),
        answer("b", 70, (0, 9)),
        answer("b", 75, (10, 12)),
    ]
    assert _clock_offsets(answers) == {here: 0, "a": 0, "b": 64}


@pytest.mark.gpu
def test_a_gpus_streams_get_a_lane_each(no_cluster):
    import cupy

    a = cupy.asarray(definite(1024))
    with mg.trace() as t:
        mg.Cholesky(a, block=64)
    frame = t.to_frame()
    assert {"panel", "update 1", "update 2"} <= set(frame.stream)
    updates = frame[frame.stream.isin(["update 1", "update 2"])]
    assert set(updates.task) == {"update"} and (updates.groupby("stream").seconds.sum() > 0).all()
    labels = [label.get_text() for label in t.plot(Figure().subplots()).get_yticklabels()]
    assert sorted(label.rpartition(": ")[2] for label in labels) == sorted(set(frame.stream))

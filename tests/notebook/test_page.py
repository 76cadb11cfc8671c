"""What the monitor shows for given heartbeats."""

import re
import time

from multigpu.notebook import page
from multigpu.notebook.pictures import colour
from multigpu.notebook.watcher import SAMPLES, Watcher
from multigpu.runtime.monitoring.activity import Operation
from multigpu.runtime.monitoring.telemetry import Drawing
from tests.notebook.fakes import metrics


def watched(*heartbeats, operations=()):
    watcher = Watcher()
    for one in heartbeats:
        watcher.update(one, list(operations))
    return watcher


def text(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_a_shared_gpu_counts_once():
    watcher = watched(metrics(4, 0, per_gpu=2), metrics(4, 1, per_gpu=2))
    assert text(page.heading(watcher)) == "multigpu 4 workers sharing 2 × NVIDIA H200 160 TFLOP/s"
    shown = text(page.body(watcher))
    assert (shown.count("97%"), shown.count("60 GiB of 100 GiB 0 B 40 TFLOP/s 10 GB/s")) == (2, 4)


def test_what_cannot_be_read_is_unknown():
    for count in (1, 64):
        shown = text(page.body(watched(metrics(count, utilisation=None))))
        assert shown.count("unknown") == count
        assert "0%" not in shown


def test_many_workers_get_tiles_by_host():
    watcher = watched(metrics(64, 0), metrics(64, 1, spilled=2**30))
    assert "64 workers on 64 × NVIDIA H200, on 8 hosts 2.56 PFLOP/s" in text(page.heading(watcher))
    body = page.body(watcher)
    assert (body.count('"mg-tile"'), body.count("node-"), body.count("1 GiB spilled")) == (
        64,
        8,
        64,
    )


def test_text_stays_text():
    nasty = '<img src=x onerror="1">'
    failed = Operation(nasty, state="failed", error=nasty, ended=time.monotonic())
    jobs = {failed.id: {"flops": 0, "drawing": Drawing((4, 4), (0, 2, 4), 4, [[nasty]], False, 1)}}
    for count in (1, 20):
        own = metrics(count, host=nasty, device=nasty, device_id=nasty, jobs=jobs)
        for i, worker in enumerate(own.values()):
            worker["worker"] = f"{nasty}{i}"
        watcher = watched(own, {}, own, operations=[failed])
        html = page.heading(watcher) + page.body(watcher)
        assert "<img" not in html
        assert html.count("&lt;img") >= 5 + count


def test_progress_is_weighted_by_flops_and_never_goes_back():
    running = Operation("lu", planned=1000, started=time.monotonic() - 10)
    drawing = Drawing((80, 80), range(0, 81, 10), 80, [list(metrics(2))], False, 3)
    jobs = {running.id: {"flops": 125, "drawing": drawing}}
    watcher = watched(metrics(2, 0, jobs=jobs), metrics(2, 1), operations=[running])
    body = page.body(watcher)
    assert "lu 25% 30 s left 25 FLOP/s lu, 80 × 80 3 of 8 panels" in text(body)
    assert len(set(re.findall(r'<rect[^>]*fill="([^"]*)"', body))) == 2


def test_the_map_shows_a_grid_s_tiles():
    running, workers = Operation("cholesky", planned=1), list(metrics(4))
    drawing = Drawing((30, 30), (0, 10, 20, 30), 10, [workers[::2], workers[1::2]], True, 1)
    jobs = {running.id: {"flops": 0, "drawing": drawing}}
    body = page.body(watched(metrics(4, jobs=jobs), operations=[running]))
    tiles = re.findall(r'<rect[^>]*fill="([^"]*)" opacity="([^"]*)"', body)
    assert [fill for fill, _ in tiles] == [colour(rank) for rank in (0, 1, 0, 3, 2, 0)]
    assert [opacity for _, opacity in tiles] == ["1", "1", "1", "0.6", "0.6", "0.3"]


def test_lazy_work_shows_while_it_advances():
    def at(seconds, flops):
        job = {"flops": flops, "lazy": "expm", "total": 100}
        return metrics(1, seconds, jobs={"expm 100": job})

    assert not watched(at(0, 100), at(1, 100)).operations
    (progress,) = watched(at(0, 100), at(1, 140)).operations
    assert (progress.name, progress.state, progress.share) == ("expm", "running", 0.4)
    assert watched(at(0, 100), at(1, 140), at(2, 200)).operations[0].state == "done"


def test_losses_silences_and_restarts_are_told():
    back = metrics(1, 3) | {"tcp://node:1": metrics(2, 3)["tcp://node:9001"]}
    assert "silent for 9 s" in text(page.body(watched(metrics(2, silent=9))))
    assert "1 worker on" in text(page.heading(watched(metrics(2, 0), metrics(1, 1))))
    events = watched(metrics(2, 0), metrics(1, 1), metrics(1, 2), back).events
    assert [event[9:] for event in events] == ["worker 1 was lost", "worker 1 restarted"]


def test_history_is_bounded():
    watcher = watched(
        *(
            metrics(1, t) | {f"tcp://{t}": metrics(1, t, worker=f"w{t}")["tcp://node:9000"]}
            for t in range(300)
        )
    )
    assert len(watcher.workers["0"].samples) == SAMPLES
    assert len(watcher.workers) + len(watcher.events) <= 10

"""What the monitor shows for given heartbeats."""

import re
import time

import numpy as np
import pytest

from multigpu.notebook import page
from multigpu.notebook.pictures import colour
from multigpu.notebook.watcher import SAMPLES, Watcher
from multigpu.runtime.monitoring.activity import Operation
from multigpu.runtime.monitoring.telemetry import Drawing
from tests.notebook.fakes import metrics


def watched(*heartbeats, operations=(), lazy=()):
    watcher = Watcher()
    for one in heartbeats:
        watcher.update(one, list(operations), lazy)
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


def job(**own):
    usual = {"id": "1", "name": "expm", "operation": "", "state": "running", "error": ""}
    return {**usual, "seconds": 10, "ago": 0, "share": 0.25, "flops": 1000, **own}


def test_the_time_left_counts_down_between_long_tasks():
    watcher = Watcher()
    for reading, shown in [
        (job(seconds=7, share=0, flops=0), "expm running 7 s so far"),
        (job(), "expm 25% 30 s left 100 FLOP/s"),
        (job(seconds=20), "expm 25% 20 s left 50 FLOP/s"),
        (job(seconds=50), "expm 25% 50 s so far"),
        (job(seconds=60, share=1), "expm 99% 60 s so far"),
        (job(seconds=61, share=1, state="done", ago=1), "expm done 61 s"),
    ]:
        watcher.update(metrics(1), [], [reading])
        assert text(page.body(watcher)).startswith(shown)


def test_one_long_task_shows_its_time():
    running = Operation("eigh", planned=1000, started=time.monotonic() - 200)
    shown = text(page.body(watched(metrics(1), operations=[running])))
    assert shown.startswith("eigh running 3 min 20 s so far")


def test_lazy_work_stands_in_for_the_call_that_fetches_it():
    fetch = Operation("to_numpy", started=time.monotonic() - 10)

    def names(**own):
        watcher = watched(metrics(1), operations=[fetch], lazy=[job(operation=fetch.id, **own)])
        return [row.name for row in watcher.operations]

    assert names() == ["expm"]
    assert names(state="done", ago=1) == ["to_numpy", "expm"]


@pytest.mark.parametrize("seconds", [0.5, 6, 45])
@pytest.mark.parametrize("opened", [0, 8])
def test_a_rate_is_never_more_than_the_true_one_however_long_the_tasks(seconds, opened):
    """Tasks run at 100 FLOP/s from second 1 to second 181, and the monitor may open among them."""
    watcher, rates = Watcher(), {}
    for now in np.arange(opened, 184, 0.5):
        flops = 100 * seconds * (np.clip(now - 1, 0, 180) // seconds)
        watcher.update(metrics(1, now, flops=flops, busy=1 < now < 181), [])
        rates[now] = watcher.workers["0"].rate("flops")
    assert max(rates.values()) == pytest.approx(100)
    assert [rates[now] for now in range(100, 181)] == pytest.approx([100] * 81)
    assert rates[183] == 0


def test_without_news_nothing_looks_live():
    running = Operation("lu", planned=1000, started=time.monotonic() - 10)
    beats = (metrics(2, t, jobs={running.id: {"flops": 125}}) for t in (0, 1))
    watcher = watched(*beats, operations=[running], lazy=[job()])
    watcher.lose_touch([running])
    assert text(page.body(watcher, live=False)) == "expm unknown lu unknown"
    for count in (2, 20):
        shown = text(page.body(watched(metrics(count, 0), metrics(count, 1, silent=9))))
        assert not re.search("GiB|%|/s", shown)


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

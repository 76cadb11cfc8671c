import io
import pickle
import sys
import time

import dask
import numpy as np
import pytest

import multigpu as mg
from multigpu.runtime.monitoring import progress_bar
from multigpu.runtime.monitoring.formatting import Facts, in_bytes, in_seconds, per_second
from tests.support import definite, eventually, random


@pytest.mark.parametrize("factor", [mg.Cholesky, mg.LU, mg.QR, mg.LDL])
def test_a_factor_says_where_it_is_and_what_it_took(place, factor):
    f = factor(place.put(definite(64)), block=16)
    for shown in (repr(f), f._repr_html_()):
        for fact in (
            "(64, 64)",
            "float64",
            "KiB",
            "FLOP/s",
            "worker 0" if place.cluster else "this process",
        ):
            assert fact in shown


def test_a_result_shows_its_facts_and_stays_a_dask_array(cluster):
    a = mg.asarray(random((64, 64)))
    c = mg.matmul(a, a, block=16)
    for shown in c._repr_mimebundle_().values():
        for fact in ("from matmul", "(64, 64)", "32 KiB", "worker 0", "FLOP/s"):
            assert fact in shown
    assert not hasattr(c + 1, "_repr_mimebundle_")
    assert np.array_equal(mg.to_numpy(pickle.loads(pickle.dumps(c))), mg.to_numpy(c))
    c[0, 0] = 1
    assert not c._repr_mimebundle_()


@pytest.mark.parametrize("name", ["cholesky", "inv", "eigvalsh", "svdvals"])
def test_a_result_is_credited_to_the_whole_call(cluster, name):
    result = getattr(mg, name)(mg.asarray(definite(32)))
    shown = result._repr_mimebundle_()["text/plain"]
    assert f"from {name}:" in shown and "FLOP/s" in shown


def test_a_slow_scheduler_breaks_no_display(cluster):
    a = mg.asarray(definite(8))
    cluster.client.loop.add_callback(time.sleep, 2.5)
    assert "no answer" in repr(cluster)
    assert "placement unknown" in a._repr_mimebundle_()["text/plain"]


def test_a_cluster_describes_itself(cluster):
    assert eventually(lambda: "in use" in repr(cluster))
    for shown in (repr(cluster), cluster._repr_html_()):
        assert cluster.devices[0]["device"] in shown and cluster.backend in shown


def test_facts_stay_text_and_round_well():
    assert "<b>" not in Facts("<b>", {"<b>": "<b>"}).html()
    assert [in_bytes(n) for n in (0, 999, 1023, 3 * 2**40)] == [
        "0 B",
        "999 B",
        "0.999 KiB",
        "3 TiB",
    ]
    assert [in_seconds(t) for t in (0.01234, 0.9999, 119.7)] == ["12.3 ms", "1 s", "2 min 0 s"]
    assert per_second(999.9e9, "FLOP") == "1 TFLOP/s"


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_a_bar_shows_on_a_terminal_unless_turned_off(team, monkeypatch, terminal, wanted):
    a, stream = mg.asarray(random((200, 200))), io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress_bar, "DELAY_SECONDS", 0)
    with dask.config.set({"multigpu.progress": wanted}):
        mg.LU(a, block=4)
    assert ("lu:" in stream.getvalue() and "FLOP" in stream.getvalue()) == (terminal and wanted)

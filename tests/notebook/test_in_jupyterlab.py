import re

import pytest

from tests.notebook.lab import BROWSER, KERNEL, notebook_in_lab
from tests.support import eventually

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.skipif(not BROWSER, reason="chromium is not installed")

START = """
import os, time
import dask.array as da
import numpy as np
import multigpu as mg

def wait(x, block_id):
    while block_id[0] == 3 and not os.path.exists("open"):
        time.sleep(0.02)
    return x

cluster = mg.start(2, backend="cpu")
g = mg.asarray(da.random.default_rng(0).standard_normal((2500, 2500), chunks=(2500, 250)))
stack = da.zeros((4, 3, 3), chunks=(1, 3, 3))
"""
CELLS = {
    "start": START + "mg.monitor()",
    "eager": "mg.eigh(g, block=250)",
    "lazy": "print('sum', mg.expm(stack.map_blocks(wait, meta=stack._meta)).compute().sum())",
    "failing": "mg.solve_tridiagonal(0, 0, 0, da.ones((2, 4))).compute()",
    "curve": "a = mg.sparse.asarray(np.diag([2.0, 3]))\n"
    "print('answer', mg.to_numpy(mg.sparse.solve(a, [84, 3]).x).round(6)[0])",
    "close": "cluster.close()",
    "again": "cluster = mg.start(1, backend='cpu')\nmg.monitor()",
    "endless": "mg.LU(da.eye(8).map_blocks(lambda x: time.sleep(60) or x, meta=np.eye(0)))",
}
OVERFLOWING = """panel => [...panel.querySelectorAll('*')].filter(part => {
    const own = part.getBoundingClientRect(), whole = panel.getBoundingClientRect();
    return own.width && (own.left < whole.left || own.right > Math.min(whole.right, innerWidth));
}).map(part => part.outerHTML.slice(0, 60))"""


class Session:
    """The notebook of `CELLS`, and the parts of its latest monitor."""

    def __init__(self, notebook):
        self.notebook, self.page = notebook, notebook.page
        self.panel = self.page.locator(".mg-monitor").last
        self.cancel = self.panel.get_by_role("button", name="Cancel")
        self.running = self.panel.locator(".mg-status.mg-running")
        self.newest = self.panel.locator(".mg-operation").first
        self.disconnected = self.panel.get_by_text("The monitor is disconnected")

    def run(self, name):
        """Start a cell, and return its output."""
        self.notebook.run(index := list(CELLS).index(name))
        return self.notebook.output(index)

    def interrupt(self):
        self.notebook.command("notebook:interrupt-kernel")


def expect_a_short_error(output, name):
    expect(output).to_contain_text(name)
    assert "Cell In[" in output.inner_text() and len(output.inner_text().splitlines()) < 10


def check_eager_work(lab):
    output = lab.run("eager")
    expect(lab.running).to_have_text(re.compile(r"\d+%"))
    expect(lab.running).not_to_have_text(lab.running.inner_text())
    expect(lab.running).to_have_text(re.compile(r"\d+%"))  # and it is still running
    expect(lab.panel.locator(".mg-matrix")).to_be_visible()
    lab.cancel.click()
    expect_a_short_error(output, "CancelledError")
    cancelled = lab.panel.locator(".mg-status.mg-cancelled")
    expect(cancelled).to_have_count(1)

    lab.run("eager")
    expect(lab.running).to_be_visible()
    lab.interrupt()
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(cancelled).to_have_count(2)


def check_lazy_work(lab, gate):
    partly_done = re.compile(r"^expm(25|50|75)%")
    output = lab.run("lazy")
    expect(lab.newest).to_have_text(partly_done)
    lab.cancel.click()
    expect_a_short_error(output, "CancelledError")
    expect(lab.newest).to_contain_text("expmcancelled")

    lab.run("lazy")
    expect(lab.newest).to_have_text(partly_done)
    lab.interrupt()
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(lab.newest).to_contain_text("expmcancelled")

    lab.run("lazy")
    expect(lab.newest).to_have_text(partly_done)
    gate.touch()
    expect(output).to_contain_text("sum 12.0")
    expect(lab.newest).to_contain_text("expmdone")
    expect(lab.cancel).to_be_disabled()

    expect_a_short_error(lab.run("failing"), "SingularMatrixError")
    expect(lab.newest).to_have_text(re.compile("^solve_tridiagonalfailed.*is singular"))
    assert "never retrieved" not in lab.page.content()


def check_narrow_windows(lab):
    expect(lab.run("curve")).to_contain_text("answer 42.0")
    expect(lab.panel.locator(".mg-curve")).to_be_visible()
    lab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
    for width in (800, 600, 420, 1400):
        lab.page.set_viewport_size({"width": width, "height": 2400})
        lab.page.wait_for_function(f"document.querySelector('#main').offsetWidth == {width}")
        assert eventually(lambda: not lab.panel.evaluate(OVERFLOWING), 5), (
            width,
            lab.panel.evaluate(OVERFLOWING),
        )


def check_closing(lab):
    lab.run("close")
    expect(lab.panel.locator(".mg-rate")).to_have_text("closed")
    expect(lab.panel.locator(".mg-workers")).to_have_count(0)
    expect(lab.cancel).to_be_hidden()


def check_a_restart(lab):
    lab.run("again")
    expect(lab.panel.locator(".mg-name")).to_have_text(["0"])
    lab.run("endless")
    expect(lab.newest).to_have_text(re.compile(r"^lurunning[\d.]+ s so far"))
    expect(lab.disconnected).to_be_hidden()
    lab.page.evaluate(f"() => {{ {KERNEL}.restart() }}")
    expect(lab.disconnected).to_be_visible()
    expect(lab.running).to_be_hidden()
    expect(lab.cancel).to_be_hidden()
    # The first monitor has been silent for longer, and still says why.
    expect(lab.page.locator(".mg-rate").first).to_be_visible()


@pytest.mark.timeout(300)
def test_the_panel_follows_the_work_and_never_looks_live_when_it_is_not(
    no_cluster, unprofiled, tmp_path
):
    viewport = {"width": 1400, "height": 2400}
    with notebook_in_lab(tmp_path, list(CELLS.values()), viewport=viewport) as notebook:
        expect.set_options(timeout=60_000)
        lab = Session(notebook)
        lab.run("start")
        expect(lab.panel.locator(".mg-name")).to_have_text(["0", "1"])
        check_eager_work(lab)
        check_lazy_work(lab, tmp_path / "open")
        check_narrow_windows(lab)
        check_closing(lab)
        check_a_restart(lab)

import re

import pytest

from tests.notebook.lab import BROWSER, notebook_in_lab

pytestmark = pytest.mark.skipif(not BROWSER, reason="chromium is not installed")

START = """
import dask.array as da
import multigpu as mg
cluster = mg.start(2, backend="cpu")
g = mg.asarray(da.random.default_rng(0).standard_normal((2500, 2500), chunks=(2500, 250)))
mg.monitor()
"""
BLOCKING = "mg.eigh(g, block=250)"
AFTERWARDS = "print('answer', mg.to_numpy(mg.solve(mg.asarray([[2.0]]), [84]))[0])"


@pytest.mark.timeout(240)
def test_the_panel_changes_while_a_cell_blocks_and_can_cancel_it(no_cluster, tmp_path):
    from playwright.sync_api import expect

    cells = [START, BLOCKING, AFTERWARDS, "cluster.close()"]
    with notebook_in_lab(tmp_path, cells) as notebook:
        expect.set_options(timeout=60_000)
        panel = notebook.page.locator(".mg-monitor")
        progress = panel.locator(".mg-status.mg-running")
        cancelled = panel.locator(".mg-status.mg-cancelled")
        notebook.run(0)
        expect(panel.locator(".mg-name")).to_have_text(["0", "1"])

        notebook.run(1)
        expect(progress).to_have_text(re.compile(r"\d+%"))
        expect(progress).not_to_have_text(progress.inner_text())
        expect(progress).to_have_text(re.compile(r"\d+%"))  # and it is still running
        expect(panel.locator(".mg-matrix")).to_be_visible()
        panel.get_by_role("button", name="Cancel").click()
        expect(notebook.output(1)).to_contain_text("CancelledError")
        expect(cancelled).to_have_count(1)

        notebook.run(1)
        expect(progress).to_be_visible()
        notebook.command("notebook:interrupt-kernel")
        expect(notebook.output(1)).to_contain_text("KeyboardInterrupt")
        expect(cancelled).to_have_count(2)

        notebook.run(2)
        expect(notebook.output(2)).to_contain_text("answer 42.0")
        notebook.run(3)
        expect(panel.locator(".mg-rate")).to_have_text("closed")

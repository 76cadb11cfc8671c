"""JupyterLab on loopback, in a headless browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import eventually

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SERVER = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


class Notebook:
    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, given]) => { window.jupyterapp.commands.execute(name, given) }",
            [name, arguments],
        )

    def run(self, index):
        """Start a cell, without waiting for it. One sent too soon after an error is aborted."""
        self.page.wait_for_function(f"{KERNEL}?.status === 'idle'", timeout=60_000)
        self.page.evaluate(
            f"{KERNEL}.requestExecute({{code: '', silent: true}}).done.then(() => 0)"
        )
        self.page.evaluate(
            "i => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        self.command("notebook:run-cell")

    def output(self, index):
        return self.page.locator(".jp-CodeCell").nth(index).locator(".jp-OutputArea").first


@contextmanager
def notebook_in_lab(folder, cells, **page_options):
    import nbformat
    from playwright.sync_api import sync_playwright

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    content = nbformat.v4.new_notebook(
        cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel
    )
    nbformat.write(content, folder / "test.ipynb")
    (folder / "settings").mkdir()
    shutil.copy(Path(__file__).parents[2] / "notebooks" / "overrides.json", folder / "settings")
    token = secrets.token_hex()
    private = {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "jupyterlab",
                *SERVER,
                f"--LabApp.app_settings_dir={folder / 'settings'}",
            ],
            cwd=folder,
            env={**os.environ, **private, "JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        )
    try:
        assert eventually(lambda: any((folder / "RUNTIME").glob("jpserver-*-open.html")), 60)
        (info,) = (folder / "RUNTIME").glob("jpserver-*.json")
        url = json.loads(info.read_text())["url"]
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE)
            page = browser.new_page(**{"viewport": {"width": 1400, "height": 1400}, **page_options})
            page.goto(f"{url}lab/tree/test.ipynb?token={token}")
            yield Notebook(page)
            browser.close()
    finally:
        server.terminate()
        server.wait(30)

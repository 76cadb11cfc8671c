"""The monitor as a widget, and the thread that keeps it fresh while a cell blocks."""

from __future__ import annotations

import contextvars
import threading
from importlib.resources import files

import ipywidgets
from IPython import get_ipython

from multigpu.errors import WorkerLostError
from multigpu.notebook import page
from multigpu.notebook.watcher import HEARTBEAT_SECONDS, Metrics, Watcher
from multigpu.runtime.cluster.workers import Workers

_ADVICE = (
    '<span class="mg-faint" title="A Cancel button needs ipykernel 7, and JupyterLab 4.4 with its '
    'setting Kernel Comms over subshells">To cancel, interrupt the kernel.</span>'
)


def clicks_arrive_while_a_cell_runs() -> bool:
    """They do if the front end has asked the kernel for a second shell, on a thread of its own."""
    if (kernel := getattr(get_ipython(), "kernel", None)) is None:
        return True
    manager = getattr(getattr(kernel, "shell_channel_thread", None), "_manager", None)
    return bool(manager and manager.list_subshell())


class Panel(ipywidgets.VBox):
    def __init__(self, team: Workers) -> None:
        self._team, self._watcher = team, Watcher()
        self._closings, self._metrics = team.closings, Metrics()
        self._over, self._lock = threading.Event(), threading.RLock()
        self._heading = ipywidgets.HTML(layout={"flex": "1 1 auto"})
        self._body, self._advice = ipywidgets.HTML(), ipywidgets.HTML(_ADVICE)
        self._cancel = ipywidgets.Button(
            description="Cancel", icon="stop", tooltip="Stop the running work"
        )
        self._cancel.on_click(lambda _: team.activity.cancel())
        # ipykernel 7.4 would hand the click to the shell that last wrote to the button, which is
        # the one that is blocked, instead of to the one that the front end names.
        self._cancel.comm._reply_subshell_for = lambda data, named: named
        css = (files(__package__) / "monitor.css").read_text(encoding="utf-8")
        style = ipywidgets.HTML(f"<style>{css}</style>", layout={"display": "none"})
        top = ipywidgets.HBox(
            [self._heading, self._advice, self._cancel], layout={"align_items": "center"}
        )
        super().__init__([style, top, self._body])
        for name in ("mg-monitor", "tex2jax_ignore", "mathjax_ignore"):
            self.add_class(name)
        self._refresh()
        # ipykernel 7.0 sends a widget's update only from within the context of a cell.
        context = contextvars.copy_context()
        threading.Thread(
            target=context.run, args=[self._run], name="multigpu-monitor", daemon=True
        ).start()

    @property
    def is_live(self) -> bool:
        return not (self._over.is_set() or self._is_closed())

    def _is_closed(self) -> bool:
        team = self._team
        return team.closings > self._closings or team.client.status in ("closing", "closed")

    def _run(self) -> None:
        try:
            while not self._over.wait(HEARTBEAT_SECONDS):
                self._refresh()
        except Exception as error:  # the panel must not go on looking live
            self._heading.value = page.heading(Watcher(), f"stopped by {error!r}")
            raise
        finally:
            self._over.set()

    def _refresh(self) -> None:
        notice, operations = "", self._team.activity.operations()
        try:
            self._metrics = self._team.metrics()
        except (WorkerLostError, OSError, RuntimeError):
            notice = "no answer from the scheduler"
        self._watcher.update(self._metrics, operations)
        with self._lock:
            if self._over.is_set():
                return
            if self._is_closed():
                notice = "closed"
                self._over.set()
            self._heading.value = page.heading(self._watcher, notice)
            self._body.value = page.body(self._watcher)
            running = any(operation.ended is None for operation in operations)
            self._cancel.disabled = not running
            self._cancel.button_style = "danger" if running else ""
            clickable = clicks_arrive_while_a_cell_runs() or not self.is_live
            self._cancel.layout.display = None if clickable else "none"
            self._advice.layout.display = "none" if clickable else None

    def close(self) -> None:
        """Stop updating, and remove the panel."""
        with self._lock:
            self._over.set()
            for widget in (*self.children, self._heading, self._advice, self._cancel):
                widget.close()
            super().close()

    def __repr__(self) -> str:
        return "<multigpu monitor: it shows in Jupyter, with ipywidgets>"

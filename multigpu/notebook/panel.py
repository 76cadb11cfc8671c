"""The monitor as a widget, and the thread that keeps it fresh while a cell blocks."""

from __future__ import annotations

import contextvars
import itertools
import threading
from importlib.resources import files

import ipywidgets
from IPython import get_ipython

from multigpu.errors import WorkerLostError
from multigpu.notebook import page
from multigpu.notebook.watcher import HEARTBEAT_SECONDS, Watcher
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.execution.supervisor import readings

_ADVICE = (
    '<span class="mg-faint" title="A Cancel button needs ipykernel 7, and JupyterLab 4.4 with its '
    'setting Kernel Comms over subshells">To cancel, interrupt the kernel.</span>'
)
_DISCONNECTED = (
    "<b>multigpu</b> The monitor is disconnected: its kernel has stopped, or is too busy to "
    "answer. After a restart, run its cell again."
)
_CLASSES = "mg-monitor", "tex2jax_ignore", "mathjax_ignore"


def clicks_arrive_while_a_cell_runs() -> bool:
    """They do if the front end has asked the kernel for a second shell, on a thread of its own."""
    if (kernel := getattr(get_ipython(), "kernel", None)) is None:
        return True
    manager = getattr(getattr(kernel, "shell_channel_thread", None), "_manager", None)
    return bool(manager and manager.list_subshell())


class Panel(ipywidgets.VBox):
    def __init__(self, team: Workers) -> None:
        self._team, self._watcher = team, Watcher()
        self._closings = team.closings
        self._beats = itertools.cycle(["mg-tick", "mg-tock"])
        self._over, self._lock = threading.Event(), threading.RLock()
        self._heading = ipywidgets.HTML(layout={"flex": "1 1 14em"})
        self._body, self._advice = ipywidgets.HTML(), ipywidgets.HTML(_ADVICE)
        self._cancel = ipywidgets.Button(
            description="Cancel", icon="stop", tooltip="Stop the running work"
        )
        self._cancel.on_click(self._cancel_all)
        # ipykernel 7.4 would hand the click to the shell that last wrote to the button, which is
        # the one that is blocked, instead of to the one that the front end names.
        self._cancel.comm._reply_subshell_for = lambda data, named: named
        css = (files(__package__) / "monitor.css").read_text(encoding="utf-8")
        style = ipywidgets.HTML(f"<style>{css}</style>", layout={"display": "none"})
        top = ipywidgets.HBox([self._heading, self._advice, self._cancel]).add_class("mg-top")
        disconnected = ipywidgets.HTML(_DISCONNECTED).add_class("mg-disconnected")
        super().__init__([style, disconnected, top, self._body.add_class("mg-body")])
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

    def _cancel_all(self, button: object) -> None:
        self._team.activity.cancel()
        self._team.watchdog.cancel_lazy_work()

    def _run(self) -> None:
        try:
            while not self._over.wait(HEARTBEAT_SECONDS):
                self._refresh()
        except Exception as error:  # the panel must not go on looking live
            self._show(f"stopped by {error!r}", last=True)
            raise
        finally:
            self._over.set()

    def _refresh(self) -> None:
        team, notice = self._team, ""
        try:
            metrics, lazy = team.watchdog.ask_scheduler(readings, team.client.id)
        except (WorkerLostError, OSError, RuntimeError):
            notice = "no answer from the scheduler"
        else:
            self._watcher.update(metrics, team.activity.operations(), lazy)
        closed = self._is_closed()
        self._show("closed" if closed else notice, last=closed)

    def _show(self, notice: str, *, last: bool) -> None:
        """A `notice` says why there are no fresh readings, and takes their place."""
        with self._lock:
            if self._over.is_set():
                return
            if last:
                self._over.set()
            operations = self._team.activity.operations()
            if notice:
                self._watcher.lose_touch(operations)
            running = self._watcher.is_running or any(o.ended is None for o in operations)
            self._heading.value = page.heading(self._watcher, notice)
            self._body.value = page.body(self._watcher, live=not notice)
            self._cancel.disabled = last or not running
            self._cancel.button_style = "" if self._cancel.disabled else "danger"
            clickable = clicks_arrive_while_a_cell_runs()
            self._cancel.layout.display = None if clickable and not last else "none"
            self._advice.layout.display = "none" if clickable or last else None
            # A dead kernel cannot say so. Each change of class restarts a timer in monitor.css.
            self._dom_classes = _CLASSES if last else (*_CLASSES, next(self._beats))

    def close(self) -> None:
        """Stop updating, and remove the panel."""
        with self._lock:
            self._over.set()
            for widget in (*self.children, self._heading, self._advice, self._cancel):
                widget.close()
            super().close()

    def __repr__(self) -> str:
        return "<multigpu monitor: it shows in Jupyter, with ipywidgets>"

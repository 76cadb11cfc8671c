"""A live view of a cluster, in the notebook itself."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, ref

from multigpu.runtime.cluster.cluster import Cluster, workers_for
from multigpu.runtime.cluster.workers import Workers

_panels: WeakKeyDictionary[Workers, ref[Any]] = WeakKeyDictionary()


def monitor(cluster: Cluster | None = None) -> Any:
    """An ipywidgets panel of the workers, the running operations, and the matrix being factored.

    It updates while a cell blocks, until its ``close()`` or the cluster's. Called again, as from a
    re-run cell, it returns the panel that is already live.

    Parameters
    ----------
    cluster
        By default the current one.
    """
    team = workers_for(cluster, "mg.monitor")
    from multigpu.notebook.panel import Panel

    panel = _panels[team]() if team in _panels else None
    if panel is None or not panel.is_live:
        panel = Panel(team)
        _panels[team] = ref(panel)
    return panel

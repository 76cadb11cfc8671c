"""Making one worker misbehave, or wait, in the middle of a run."""

import os
import time

from distributed import get_worker

from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.dask_compat import is_wanted
from multigpu.runtime.monitoring.telemetry import Recorder
from tests.support import eventually


def _arm(act, calls):
    broadcast, left = Communicator.broadcast, [calls]

    def sabotaged(self, x, root):
        left[0] -= 1
        if not left[0]:
            Communicator.broadcast = broadcast
            act()
        return broadcast(self, x, root)

    Communicator.broadcast = sabotaged


def sabotage(cluster, flag, *, signal=None, error=None, seconds=0, calls=5):
    """Worker 1 acts instead of one of its broadcasts, which its peers have entered or soon will.

    It first writes its process id to `flag`.
    """

    def act():
        flag.write_text(str(os.getpid()))
        time.sleep(seconds)
        if signal:
            os.kill(os.getpid(), signal)
        if error:
            raise error

    cluster.client.run(_arm, act, calls, workers=[cluster.devices[1]["address"]])


def _arm_hold(flag):
    add = Recorder.add

    def held(self, label, task, *args, **options):
        add(self, label, task, *args, **options)
        if task == "panel":
            Recorder.add, worker = add, get_worker()
            flag.touch()
            eventually(lambda: not is_wanted(worker, worker.get_current_task()))

    Recorder.add = held


def hold(cluster, flag):
    """Worker 0 makes `flag` after its next panel, and then waits until its run is called off."""
    cluster.client.run(_arm_hold, flag, workers=[cluster.devices[0]["address"]])

"""Making one worker misbehave in the middle of a run."""

import os
import time

from multigpu.runtime.comm.communicator import Communicator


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

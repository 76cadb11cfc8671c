"""How one rank of a run reports what it has done, and learns that it must stop."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence

from multigpu.errors import WorkerLostError
from multigpu.runtime.monitoring.telemetry import Curve, Label, Recorder


class Progress:
    """Without a recorder nothing is shown, and without `must_stop` the run is never stopped.

    `must_stop` gives the error that ends the run, if there is one. `patience` is how many seconds
    the rank may wait for its peers. `workers` are the ranks' addresses.
    """

    def __init__(
        self,
        recorder: Recorder | None = None,
        label: Label = Label(""),  # noqa: B008
        workers: Sequence[str] = (),
        must_stop: Callable[[], BaseException | None] = lambda: None,
        patience: float = float("inf"),
    ) -> None:
        self.recorder, self.label, self.workers = recorder, label, workers
        self.received = Counter[int]()
        """The bytes that this rank has received from each other rank."""
        self._must_stop, self._patience, self._advanced = must_stop, patience, time.monotonic()

    def advance(self) -> None:
        """Note that the run is not stalled."""
        self._advanced = time.monotonic()

    def keep_alive(self) -> None:
        """Tell the caller too that the run is not stalled, although it has nothing to show."""
        self.advance()
        if self.recorder:
            self.recorder.report(self.label, 0, None)

    def check(self) -> None:
        """Raise if the run must stop. Any thread may call this."""
        if error := self._must_stop():
            raise error
        if time.monotonic() - self._advanced > self._patience:
            raise WorkerLostError(
                f"the workers of a run have made no progress for {self._patience:g} s; look for "
                "one that is frozen or busy with another task, or raise stall_timeout"
            )

    def report(self, flops: float = 0, curve: Curve | None = None) -> None:
        """Show progress, and raise if the run must stop. Call it after waiting for the device."""
        self.advance()
        self.check()
        if self.recorder:
            self.recorder.report(self.label, flops, curve)

    def count_received(self, nbytes: Counter[int]) -> None:
        self.received.update(nbytes)
        if self.recorder:
            self.recorder.received += nbytes.total()

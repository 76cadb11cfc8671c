"""The client's waits on the cluster, all of which go through here so that none lasts for ever."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import distributed
from distributed import Client, Future, KilledWorker

from multigpu.errors import LOST_DATA, WorkerLostError
from multigpu.runtime import dask_compat
from multigpu.runtime.data.loans import LoanEndedError
from multigpu.runtime.execution.supervisor import last_loss, lazy_results, progress
from multigpu.runtime.monitoring.activity import check_cancelled
from multigpu.runtime.monitoring.formatting import in_seconds

_POLL_SECONDS = 1.0


class Watchdog:
    """Waits for the cluster, and gives up once it has made no progress for `patience` seconds.

    `on_error` is shown each task's error before that is raised.
    """

    def __init__(
        self, client: Client, patience: float, on_error: Callable[[BaseException], None]
    ) -> None:
        self._client, self.patience, self._on_error = client, patience, on_error
        dask_compat.quieten_interrupts(client)

    def _begin(self, call: Callable[[], Awaitable[Any]]) -> concurrent.futures.Future[Any]:
        async def on_loop() -> Any:
            return await call()  # On its own loop, the client's methods return awaitables.

        if not dask_compat.is_running(self._client):
            raise WorkerLostError(
                "the cluster is closed, or its scheduler has gone; start or connect again"
            )
        return asyncio.run_coroutine_threadsafe(on_loop(), dask_compat.loop_of(self._client))

    def call(self, call: Callable[[], Awaitable[Any]], needs: Collection[str] = ()) -> Any:
        """Return the result of a client method, such as ``lambda: client.gather(future)``.

        Raises once any worker in `needs` has gone, which Dask would go on trying to reach.
        """
        check_cancelled()
        pending = self._begin(call)
        seen, since = None, time.monotonic()
        try:
            while not _wait_unless_cancelled(pending):
                finished, busy, present = self._progress() or (seen, False, needs)
                if gone := set(needs) - set(present):
                    raise WorkerLostError(
                        f"worker {min(gone)} has gone: it died or was stopped; "
                        "run the operation again"
                    )
                if busy or finished != seen:
                    seen, since = finished, time.monotonic()
                elif time.monotonic() - since > self.patience:
                    raise WorkerLostError(
                        f"the cluster has made no progress for {self.patience:g} s; look for a "
                        "worker that is frozen or out of memory, or raise stall_timeout"
                    )
            return pending.result()
        except (concurrent.futures.CancelledError, asyncio.CancelledError):
            raise self._lost_data() from None
        except OSError as error:
            raise WorkerLostError(f"part of the cluster is out of reach: {error}") from error
        finally:
            pending.cancel()

    def ask_scheduler(self, function: Callable[..., Any], *args: object) -> Any:
        """Call `function` on the scheduler for a display. Raises `TimeoutError` after a second."""
        asked = self._begin(lambda: self._client.run_on_scheduler(function, *args))
        try:
            return asked.result(_POLL_SECONDS)
        except concurrent.futures.CancelledError:
            raise TimeoutError from None
        finally:
            asked.cancel()

    def tell_scheduler(self, function: Callable[..., Any], *args: object) -> None:
        with suppress(WorkerLostError):
            self._begin(lambda: self._client.run_on_scheduler(function, *args))

    def cancel_lazy_work(self) -> None:
        """Have whatever waits for this client's lazy work raise `CancelledError`."""
        client = self._client

        async def cancel() -> None:
            keys = await client.run_on_scheduler(lazy_results, client.id)
            dask_compat.give_up(
                client, keys, "this was cancelled; run the cell again to restart it"
            )

        with suppress(WorkerLostError):
            self._begin(cancel)

    def _progress(self) -> tuple[int, bool, list[str]] | None:
        with suppress(OSError):  # `TimeoutError` is one of these.
            return self.ask_scheduler(progress, self.patience)
        return None

    def wait(self, futures: Sequence[Future], *, eagerly: bool = False) -> None:
        """Wait for all of `futures`, and raise the error of the first in the list that has failed.

        With `eagerly`, raise as soon as any has failed, without waiting for the others.
        """
        until = "FIRST_COMPLETED" if eagerly else "ALL_COMPLETED"

        def pending() -> list[Future]:
            return [future for future in futures if future.status != "finished"]

        async def some_of_them() -> None:
            with self._client.as_current():
                while waiting := pending():
                    await distributed.wait(waiting, return_when=until)
                    if any(future.status not in ("pending", "finished") for future in waiting):
                        return

        while pending():
            self.call(some_of_them)
            for future in futures:
                if future.status == "cancelled" or (future.status == "lost" and not eagerly):
                    raise self._lost_data()
                if future.status == "error":
                    raise self._error_of(future)

    def _error_of(self, future: Future) -> BaseException:
        self._on_error(error := self.call(future.exception))
        is_lost = isinstance(error, LoanEndedError) or dask_compat.reports_lost_result(error)
        return self._lost_data() if is_lost else _as_ours(error)

    def _lost_data(self) -> WorkerLostError:
        check_cancelled()  # Cancel releases results too.
        cause = ""
        with suppress(WorkerLostError, OSError, KeyError):  # The supervisor may not be there yet.
            if loss := self.ask_scheduler(last_loss):
                cause = f"worker {loss[0]} died or was stopped {in_seconds(loss[1])} ago; "
        return WorkerLostError(cause + LOST_DATA)

    def gather(self, futures: Sequence[Future]) -> list[Any]:
        self.wait(futures)
        return self.call(lambda: self._client.gather(list(futures)))


def _wait_unless_cancelled(pending: concurrent.futures.Future[Any]) -> bool:
    for _ in range(10):
        if concurrent.futures.wait([pending], _POLL_SECONDS / 10).done:
            return True
        check_cancelled()
    return False


def _as_ours(error: BaseException) -> BaseException:
    if isinstance(error, KilledWorker):
        return WorkerLostError(
            f"workers keep dying, last of all {error.last_worker.address}; "
            "see their logs, or use more memory"
        )
    # Raising the future's own exception would tie the caller's arrays into a cycle with it.
    with suppress(Exception):
        return copy.copy(error).with_traceback(error.__traceback__)
    return error

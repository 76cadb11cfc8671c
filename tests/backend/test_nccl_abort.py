"""NCCL allows an abort only on a non-blocking communicator, with no call inside it."""

import enum
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import multigpu as mg
from tests.backend.imitations import load
from tests.support import eventually

Result = enum.Enum("Result", ["Success", "InProgress", "RemoteError"])
ARRAY = SimpleNamespace(data=SimpleNamespace(ptr=0), nbytes=8)


@pytest.fixture
def nccl():
    binding = MagicMock(Result=Result, NCCLError=type("NCCLError", (Exception,), {}))
    binding.comm_get_async_error.return_value = Result.InProgress  # The peer never answers.
    return binding


@pytest.fixture
def connection(monkeypatch, nccl):
    imports = {"cupy": MagicMock(), "nccl.bindings": SimpleNamespace(nccl=nccl)}
    return load(monkeypatch, "nccl", imports).Connection(b"name", 0, 2)


@pytest.mark.parametrize("slow", ["broadcast", "group_end", "comm_get_async_error"])
def test_an_abort_waits_for_the_call_that_is_inside(nccl, connection, slow):
    events, leave = [], threading.Event()

    def stay_inside(*args):
        events.append("entered")
        leave.wait(20)
        events.append("left")
        return Result.InProgress

    def communicate():
        try:
            if slow == "group_end":
                connection.exchange({1: ARRAY}, {})
            else:
                connection.broadcast(ARRAY, 0)
        except mg.WorkerLostError:
            events.append("stopped")

    getattr(nccl, slow).side_effect = stay_inside
    nccl.comm_abort.side_effect = lambda handle: events.append("aborted")
    task, watcher = (threading.Thread(target=f) for f in (communicate, connection.abort))
    task.start()
    assert eventually(lambda: events)
    watcher.start()
    watcher.join(0.1)
    assert events == ["entered"]
    leave.set()
    for thread in (task, watcher):
        thread.join(20)
    assert events[-3:] == ["left", "aborted", "stopped"]
    assert nccl.Config.return_value.blocking == 0


def test_nothing_enters_a_communicator_after_its_abort(nccl, connection):
    connection.abort()
    nccl.reset_mock()
    connection.abort()
    for call in (connection.settle, lambda: connection.broadcast(ARRAY, 0)):
        with pytest.raises(mg.WorkerLostError, match="NCCL was stopped"):
            call()
    assert nccl.mock_calls == []

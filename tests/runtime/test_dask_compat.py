"""Each private name that we use is exercised here, so that a release which moves one is noticed."""

import asyncio
import concurrent.futures
import gc
import inspect
import logging
import operator
import threading
import time
import uuid
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import zict
from distributed import Event, LocalCluster, get_worker, protocol, scheduler, span, wait
from distributed.deploy import SpecCluster
from distributed.protocol import deserialize, serialize
from distributed.spill import SpillBuffer

import multigpu as mg
from multigpu.runtime import dask_compat as compat
from multigpu.runtime.data import payload
from multigpu.runtime.execution import supervisor
from multigpu.runtime.execution.supervisor import ANNOTATION, FIXED, MOVABLE
from tests.support import eventually, random, solves, stored_keys

ABSENT = "inproc://absent"


def addresses(cluster):
    return [device["address"] for device in cluster.devices]


def on_scheduler(cluster, function, *args):
    return cluster.client.run_on_scheduler(lambda dask_scheduler: function(dask_scheduler, *args))


def on_worker(cluster, address, function, *args):
    call = cluster.client.run(lambda dask_worker: function(dask_worker, *args), workers=[address])
    return call[address]


def test_the_type_of_an_arrays_chunks():
    assert isinstance(compat.meta_of(da.ma.masked_array(da.ones(3))), np.ma.MaskedArray)


def test_an_arrays_tasks_and_the_sizes_of_their_results():
    ones = da.ones((6, 4), dtype="f4", chunks=(3, 4))
    tasks = compat.tasks_of(x := ones.astype(float))
    assert tasks[x.name, 1, 0].dependencies == {(ones.name, 1, 0)}
    assert set(compat.culled(tasks, (x.name, 1, 0))) == {(x.name, 1, 0), (ones.name, 1, 0)}
    sizes = [compat.chunk_bytes(x, key) for key in ((ones.name, 0, 0), (x.name, 0, 0), "else")]
    assert sizes == [48, 96, 0]


def test_the_cuda_serializers_dispatch_by_type():
    compat.cuda_serialize.register(range)(lambda x: ({"stop": x.stop}, []))
    compat.cuda_deserialize.register(range)(lambda header, frames: range(header["stop"]))
    assert compat.cuda_loads(*compat.cuda_dumps(range(7))) == range(7)


def test_a_local_cluster_leaves_a_dead_worker_to_its_nanny():
    class Patient(compat.KeepsNannies, LocalCluster):
        def __init__(self):
            self.scheduler_info = {"workers": {"dead": {"name": 0}}}

        def __del__(self):
            self.scheduler_info.clear()

    assert "_update_worker_status" in vars(SpecCluster)
    cluster = Patient()
    cluster._update_worker_status("remove", "dead")  # Dask's own needs a loop, for its timer.
    assert cluster.scheduler_info == {"workers": {}}


def test_the_state_of_a_client_and_its_workers(team):
    assert compat.is_running(team.client) and compat.loop_of(team.client).is_running()
    assert on_scheduler(team, compat.is_connected, team.client.id)
    assert not on_scheduler(team, compat.is_connected, "nobody")

    def examine(worker):
        return (
            compat.is_cuda_worker(worker),
            compat.spill_limit(worker) > 0,
            compat.has_nanny(worker),
            compat.host_memory_limit(worker) > 0,
            compat.plugin_named(worker, "multigpu").name,
        )

    on_gpu = team.backend == "cuda"
    assert on_worker(team, addresses(team)[0], examine) == (on_gpu, on_gpu, True, True, "multigpu")
    # Dask-CUDA would name its workers after their GPUs, and stop at one for each.
    assert [d["worker"] for d in team.devices] == [str(i) for i in range(len(team.devices))]


def test_a_task_is_wanted_until_it_is_cancelled(team):
    def run():
        worker, deadline = get_worker(), time.monotonic() + 20
        key = worker.get_current_task()
        if compat.is_wanted(worker, key):
            Event(f"{key} started").set()
        while compat.is_wanted(worker, key) and time.monotonic() < deadline:
            time.sleep(0.01)
        Event(f"{key} ended").set()

    with dask.annotate(**{ANNOTATION: FIXED}):
        future = team.client.submit(run, pure=False)
    assert Event(f"{future.key} started", team.client).wait(10)

    def executing():
        states = on_scheduler(team, compat.worker_states).values()
        return [annotations.get(ANNOTATION) for w in states for annotations in w.executing]

    assert eventually(lambda: executing() == [FIXED])
    future.cancel()
    assert Event(f"{future.key} ended", team.client).wait(10)


def test_a_metric_reaches_the_scheduler(team):
    address = addresses(team)[0]

    def state():
        return on_scheduler(team, compat.worker_states)[address]

    on_worker(team, address, compat.set_metric, "answer", lambda worker: 42)
    assert eventually(lambda: state().metrics.get("answer") == 42)
    on_worker(team, address, compat.set_metric, "answer", None)
    assert eventually(lambda: "answer" not in state().metrics)
    assert state().name == "0" and state().silent < 10


def test_a_failed_task_is_recognized_in_the_log(team):
    def listen(worker):
        def note(record):
            if key := compat.failed_task_in(record):
                worker.noted_failure = key
                logging.getLogger("distributed.worker").removeFilter(note)
            return not key

        logging.getLogger("distributed.worker").addFilter(note)

    address = addresses(team)[0]
    on_worker(team, address, listen)
    wait(future := team.client.submit(divmod, 1, 0, workers=[address], pure=False))
    assert on_worker(team, address, lambda worker: worker.noted_failure) == future.key


def test_a_stream_between_workers(team):
    def accept(worker):
        async def read(comm, origin):
            await comm.write((origin, await comm.read()))
            await comm.close()

        compat.accept_streams(worker, "echo", read)

    first, second = addresses(team)[:2]

    async def call(dask_worker):
        comm = await compat.open_stream(dask_worker, second, "echo")
        await comm.write("hello")
        answer = await comm.read()
        await comm.close()
        return answer

    on_worker(team, second, accept)
    assert tuple(team.client.run(call, workers=[first])[first]) == (first, "hello")


def test_a_fetch_is_logged_and_its_serializer_learns_who_fetches(team):
    def register(dask_worker):
        def dumps(value, context=None):
            return {"to": compat.recipient_of(context)}, []

        protocol.dask_serialize.register(uuid.SafeUUID)(dumps)
        protocol.dask_deserialize.register(uuid.SafeUUID)(lambda header, frames: header["to"])
        dask_worker.test_log = compat.TransferLog(dask_worker)

    client, (first, second), start = team.client, addresses(team)[:2], time.time()
    client.run(register)
    value = client.submit(lambda: uuid.SafeUUID.safe, workers=[first], pure=False)
    assert client.submit(str, value, workers=[second]).result() == second
    assert compat.recipient_of(None) is None
    (transfer,) = on_worker(team, second, lambda worker: worker.test_log.read())
    assert transfer["source"] == first and transfer["bytes"] > 0 <= transfer["seconds"]
    assert start - 1 < transfer["started"] < time.time() + 1
    assert on_worker(team, second, lambda worker: worker.test_log.read()) == []


def test_a_task_peeks_at_a_stored_value(team):
    client, address = team.client, addresses(team)[0]
    wait(stored := client.submit(np.arange, 1000.0, workers=[address], pure=False))
    assert on_scheduler(team, compat.bytes_held, [stored.key, "absent"]) == {"0": 8000}

    def look(name):
        with compat.making_room(get_worker(), 2**20):
            return compat.peek(get_worker(), name[::-1]).sum()

    # Dask would replace an argument that equals a key by that key's value.
    assert client.submit(look, stored.key[::-1], workers=[address]).result() == 499_500
    with pytest.raises(KeyError):
        on_worker(team, address, compat.peek, "absent")


def test_tasks_that_are_pinned_to_an_absent_worker(team):
    def submit(kind):
        with dask.annotate(**{ANNOTATION: kind}):
            return team.client.submit(abs, -1, workers=[ABSENT], pure=False)

    assert submit(MOVABLE).result(10) == 1
    with pytest.raises(mg.WorkerLostError, match=f"worker {ABSENT} has gone"):
        submit(FIXED).result(10)
    foreign = submit("the user's")
    assert eventually(lambda: foreign.key in on_scheduler(team, compat.unrunnable_keys))
    assert on_scheduler(team, compat.stranded, foreign.key)[0] == [ABSENT]


def test_a_waiting_task_takes_on_the_failure_of_an_input(team):
    client = team.client
    stuck = client.submit(abs, -1, workers=[ABSENT], pure=False)
    waiting, failed = client.submit(abs, stuck), client.submit(divmod, 1, 0, pure=False)
    wait(failed)

    def pass_on(scheduler, key, other):
        before, task = compat.failed_input(scheduler, key), scheduler.tasks[key]
        task.add_dependency(scheduler.tasks[other])
        compat.fail_because_of(scheduler, key, culprit := compat.failed_input(scheduler, key))
        return before, culprit

    assert on_scheduler(team, pass_on, waiting.key, failed.key) == (None, failed.key)
    # Raising it would tie this frame to the client, which would then keep these futures for ever.
    assert isinstance(waiting.exception(10), ZeroDivisionError)


def test_the_error_for_a_lost_result_is_recognized():
    words = "Worker holding Actor was lost"
    assert f'RuntimeError("{words}")' in inspect.getsource(scheduler)
    assert compat.reports_lost_result(RuntimeError(words))
    assert not compat.reports_lost_result(RuntimeError("anything else"))


def test_what_a_cpu_worker_spills_to_disk_is_counted(tmp_path):
    worker = SimpleNamespace(data=SpillBuffer(str(tmp_path), 1000), state=SimpleNamespace(tasks={}))
    worker.data["x"] = np.ones(1000)
    assert compat.spilled_bytes(worker) == 8000


class DeviceSerialized(SimpleNamespace):
    """What Dask-CUDA keeps of a spilled value."""


def imitated_store(limit):
    """The layers of Dask-CUDA's store, in which NumPy arrays play the part of device arrays."""

    def describe(x):
        if isinstance(x, tuple):
            parts = [describe(item) for item in x]
            header = {"is-collection": True, "type-serialized": "tuple"}
            header |= {"sub-headers": [h for h, _ in parts], "frame-lengths": [1] * len(x)}
            return header, [frame for _, (frame,) in parts]
        if isinstance(x, payload.DevicePayload):
            return serialize(x, serializers=["dask"], on_error="raise")
        layout = {"shape": x.shape, "typestr": x.dtype.str, "strides": x.strides}
        header = {"type": "cupy.ndarray", "serializer": "dask", "sub-header": layout}
        return header, [memoryview(x.tobytes("A"))]

    def spill(x):
        header, frames = describe(x)
        return DeviceSerialized(header=header, frames=frames)

    class Store(SimpleNamespace):
        def __setitem__(self, key, value):
            self.device_keys.add(key)
            self.device_buffer[key] = value

    host = zict.Buffer({}, {}, 100)
    slow = zict.Func(spill, lambda s: deserialize(s.header, s.frames), host)
    device = zict.Buffer({}, slow, limit, weight=lambda key, x: dask.sizeof.sizeof(x))
    layers = {"device": device.fast.d, "host": host.fast.d, "others": {}}
    return Store(device_buffer=device, host_buffer=host, device_keys=set(), **layers)


@pytest.fixture(params=["imitated", pytest.param("dask-cuda", marks=pytest.mark.gpu)])
def spilling(request, tmp_path):
    """A worker, reduced to its event loop and a store with 20,000 bytes on the device."""
    if request.param == "imitated":
        data, xp = imitated_store(20_000), np
    else:
        import cupy as xp
        from dask_cuda.device_host_file import DeviceHostFile

        data = DeviceHostFile(str(tmp_path), device_memory_limit=20_000, memory_limit=10**6)
        compat.register_device_type(payload.DevicePayload, payload.DevicePayload.is_on_gpu)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    assert eventually(loop.is_running)
    yield SimpleNamespace(data=data, xp=xp, loop=SimpleNamespace(asyncio_loop=loop))
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_room_is_made_and_given_back(spilling):
    data = spilling.data
    for key in "ab":
        data[key] = spilling.xp.ones(1000)
    assert compat.spill_limit(spilling) == 20_000
    with pytest.raises(ZeroDivisionError), compat.making_room(spilling, 10_000):
        assert list(data.device) == ["b"]
        with compat.making_room(spilling, 10**9):
            assert not data.device
        divmod(1, 0)
    for key in "cd":
        data[key] = spilling.xp.ones(1000)
    assert list(data.device) == ["c", "d"]
    spilling.state = SimpleNamespace(
        tasks=dict.fromkeys("abcd", SimpleNamespace(get_nbytes=lambda: 8000))
    )
    assert compat.spilled_bytes(spilling) == 16_000


@pytest.mark.parametrize("on_disk", [False, True])
def test_peeking_leaves_a_value_where_it_is(spilling, on_disk):
    data, x = spilling.data, np.asfortranarray(random((20, 10), complex))
    data["x"] = stored = spilling.xp.asarray(x)
    data["pair"] = stored, spilling.xp.arange(3)
    assert compat.peek(spilling, "x") is stored
    with compat.making_room(spilling, 20_000):
        assert not data.device
    if on_disk:
        data.host_buffer.evict_until_below_target(0)
        assert not data.host
    for found in (compat.peek(spilling, "x"), compat.peek(spilling, "pair")[0]):
        assert type(found) is np.ndarray and np.array_equal(found, x)
        assert found.flags.f_contiguous and not found.flags.writeable
    assert not data.device
    with pytest.raises(KeyError):
        compat.peek(spilling, "absent")


@dataclass
class Tile(payload.DevicePayload):
    array: object

    def arrays(self):
        return [self.array]


def test_a_spilled_payload_is_seen_with_host_arrays(spilling, monkeypatch):
    array = spilling.xp.arange(3000.0)
    if spilling.xp is np:
        monkeypatch.setattr(payload, "gpu_of", lambda x: 0 if x is array else None)
        monkeypatch.setattr(payload, "to_host", lambda x, pinned: np.copy(x))
    spilling.data["tile"] = Tile(array)
    assert not spilling.data.device
    found = compat.peek(spilling, "tile").array
    assert type(found) is np.ndarray and np.array_equal(found, np.arange(3000))


def test_messages_of_our_own_cluster_are_sent_promptly(team):
    def intervals(scheduler):
        return [stream.interval for stream in scheduler.stream_comms.values()]

    assert set(on_scheduler(team, intervals)) == {team.client.scheduler_comm.interval} == {5e-4}
    assert "self.interval" in inspect.getsource(type(team.client.scheduler_comm)._background_send)


def test_each_chunks_argument_is_found_in_a_fused_task():
    each = compat.PerChunk(
        "add", ((1, 1, 1),), lambda index: partial(operator.add, 10.5 * index[0])
    )
    x = da.map_blocks(lambda x, add: add(x), da.ones(3, chunks=1), each, meta=np.empty(0)) + 1
    assert list(x.compute(scheduler="sync")) == [2, 12.5, 23]
    tasks = x.__dask_optimize__(x.dask, x.__dask_keys__()).values()
    found = [a for task in tasks for a in compat.arguments_of(task) if isinstance(a, float)]
    assert sorted(found) == [0, 10.5, 21]


def test_a_pending_result_is_given_up_with_our_error(team):
    client, event = team.client, Event(uuid.uuid4().hex, team.client)
    done = client.submit(abs, -1, pure=False)
    wait(done)
    pending = client.submit(lambda _: event.wait(20), done)

    def executing():
        return any(client.run(lambda dask_worker: compat.is_executing(dask_worker)).values())

    assert eventually(executing)
    assert on_scheduler(team, lambda s, key: [*compat.tasks_needed(s, [key])], pending.key) == [
        pending.key
    ]
    later = client.submit(abs, pending)
    assert eventually(lambda: on_scheduler(team, lambda s, key: key in s.tasks, later.key))
    assert len(on_scheduler(team, lambda s, key: [*compat.tasks_needed(s, [key])], later.key)) == 1
    later.release()
    assert not on_scheduler(team, compat.is_given_up, pending.key)

    async def give_up():
        compat.give_up(client, [done.key, pending.key], "ours")

    client.sync(give_up)
    with pytest.raises(mg.CancelledError, match=r"^ours$"):
        client.gather(pending)
    with pytest.raises(concurrent.futures.CancelledError, match="ours"):
        wait(pending)
    event.set()
    assert done.result() == 1
    assert eventually(lambda: not executing() and pending.key not in stored_keys(team))


def test_the_scheduler_tells_an_inputs_error(team):
    result = team.client.submit(abs, team.client.submit(int, "one"))
    wait(result)
    assert on_scheduler(team, compat.error_text, result.key).startswith("ValueError: invalid lit")


def test_calls_leave_no_spans_and_few_task_groups(team, monkeypatch):
    def kept(scheduler):
        spans = scheduler.extensions["spans"].spans
        ours = spans["multigpu"]
        assert ours.stop >= ours.start
        return len(spans), len(ours.groups), len(ours.metadata["collections"])

    monkeypatch.setattr(supervisor, "_SPARE_GROUPS", 2)  # The scheduler is in this process.
    gc.collect()
    assert solves()
    before = on_scheduler(team, kept)[0]
    for seed in range(3):
        assert solves(seed)
    spans, groups, graphs = on_scheduler(team, kept)
    assert (spans, graphs) == (before, 1) and groups < 20

    with span("the caller's") as own:
        assert solves()
    assert on_scheduler(team, lambda s: len(s.extensions["spans"].spans[own].groups))

"""CUDA IPC on imitated machines: pools that free blocks, GPUs without peer access, late faults."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from distributed.protocol import deserialize, serialize

import multigpu as mg
from multigpu.backend.select import cuda_backend
from multigpu.runtime.cluster import links
from multigpu.runtime.cluster.cluster import workers_for
from multigpu.runtime.data import payload
from multigpu.runtime.data.regions import Pieces
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.monitoring.telemetry import named
from tests.backend.imitations import imitate_rmm, load


class CudaError(Exception):
    pass


class Unowned:
    def __init__(self, address=None, *details):
        self.address = address


class DeviceArray(np.ndarray):
    data = SimpleNamespace(mem=Unowned(), ptr=0)
    device = SimpleNamespace(id=0)

    def get(self):
        return np.array(self)


class Node:
    """Workers on GPUs that are named by letters. `peers` are the pairs with peer access."""

    def __init__(self, monkeypatch):
        self.patch, self.peers, self.workers, self.blocks = monkeypatch, set(), {}, []

    def add(self, bus, visible, shareable="ALWAYS"):
        cupy, streams = MagicMock(), MagicMock()
        runtime = cupy.cuda.runtime

        def find(other):
            if other not in visible:
                raise CudaError("invalid device")
            return other

        def address_range(pointer):
            return 0, 0

        def view(shape, dtype, pointer, strides):
            return self.blocks[pointer.address]

        runtime.CUDARuntimeError, cupy.cuda.Device().pci_bus_id = CudaError, bus
        runtime.deviceGetByPCIBusId.side_effect = find
        runtime.deviceCanAccessPeer = lambda own, other: {bus + other, other + bus} & self.peers
        runtime.ipcGetMemHandle = lambda base: len(self.blocks) - 1
        runtime.ipcOpenMemHandle.side_effect = lambda handle: handle
        cupy.cuda.UnownedMemory = Unowned
        cupy.cuda.MemoryPointer, cupy.ndarray = lambda block, offset: block, view
        cupy.asarray = lambda x: x.view(DeviceArray)
        cupy.empty = lambda shape, dtype: np.empty(shape, dtype).view(DeviceArray)
        streams.checked = address_range
        imports = {"cupy": cupy, "cuda.bindings": MagicMock()}
        imports |= {f"multigpu.backend.cuda.{name}": streams for name in ("streams", "matrices")}
        module = load(self.patch, "ipc", imports)
        ipc = module.Ipc(shareable=module.Shareable[shareable])
        issue = ipc.issue
        ipc.issue = lambda array: self.blocks.append(array) or issue(array)
        address = f"tcp://node:{len(self.workers)}"
        worker = SimpleNamespace(ipc=ipc, runtime=runtime, address=address, readers=set())
        self.workers[address] = worker
        return worker

    def become(self, worker):
        for module in (links, payload):
            self.patch.setattr(module, "cuda_backend", lambda: worker)
        self.patch.setattr(payload, "ipc_readers", worker.readers)

    def link(self):
        def run(function, *args):
            answers = {}
            for address, worker in self.workers.items():
                self.become(worker)
                answers[address] = function(*args, *[worker] * bool(args))
            return answers

        links.link(run)
        return [sorted(int(a[-1]) for a in worker.readers) for worker in self.workers.values()]


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch)


def on_device(n):
    return np.arange(n).view(DeviceArray)


def test_two_jobs_on_one_node_each_keep_their_own_ipc(node):
    node.peers = {"ab", "cd", "ac", "ad", "bc", "bd"}
    for bus, visible in zip("abcd", ["ab", "ab", "cd", "cd"], strict=True):
        node.add(bus, visible)
    assert node.link() == [[1], [0], [3], [2]]


def test_memory_without_peer_access_is_never_opened(node):
    *_, apart = (node.add(bus, "ab") for bus in "aab")
    assert node.link() == [[1], [0], []]
    apart.runtime.ipcOpenMemHandle.assert_not_called()
    assert not any(probe.flags.contiguous for probe in node.blocks)  # A kernel reads them.


@pytest.mark.parametrize(("pool", "opens", "closes"), [("ALWAYS", 1, 0), ("WHILE_ALLOCATED", 2, 2)])
def test_a_block_stays_open_only_if_its_pool_never_frees_it(node, pool, opens, closes):
    sender, receiver = node.add("a", "a", pool), node.add("a", "a")
    ticket = sender.ipc.issue(on_device(5))
    for _ in range(2):
        assert receiver.ipc.redeem(ticket).tolist() == [0, 1, 2, 3, 4]
    assert receiver.runtime.ipcOpenMemHandle.call_count == opens
    assert receiver.runtime.ipcCloseMemHandle.call_count == closes


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (["Cuda"], "ALWAYS"),
        (["Cuda", ("Pool", 256)], "WHILE_ALLOCATED"),
        (["Managed", ("Pool", 256)], "NEVER"),
    ],
)
def test_only_our_own_pool_is_known_never_to_free_blocks(monkeypatch, layers, expected):
    assert imitate_rmm(monkeypatch, layers, 2**30).Pool(1, None).shareable == expected


def test_after_a_late_failure_data_goes_through_the_host(node, monkeypatch):
    sender, receiver, _ = (node.add("a", "a") for _ in range(3))
    assert node.link() == [[1, 2], [0, 2], [0, 1]]
    monkeypatch.setattr(payload, "gpu_of", lambda x: 0 if isinstance(x, DeviceArray) else None)
    monkeypatch.setattr(payload, "to_host", lambda x, pinned: np.array(x))
    receiver.asarray, receiver.xp = np.asarray, MagicMock()

    def transfer():
        node.become(sender)
        issue = sender.ipc.issue
        with monkeypatch.context() as patch:  # The private copy of `Ticket` cannot be pickled.
            patch.setattr(sender.ipc, "issue", lambda x: SimpleNamespace(**issue(x)._asdict()))
            context = {"recipient": {"address": receiver.address}}
            sent = serialize(Pieces([((), on_device(5))]), ["dask"], "raise", context)
        node.become(receiver)
        return deserialize(*sent)

    assert transfer().items[0][1].tolist() == [0, 1, 2, 3, 4]
    receiver.runtime.ipcOpenMemHandle.side_effect = CudaError("the mapping failed")
    assert isinstance(transfer().error, payload.IpcError)
    with pytest.warns(UserWarning, match=f"IPC from worker {sender.address} has failed"):
        assert node.link() == [[], [0, 2], [0]]
    assert transfer().items[0][1].tolist() == [0, 1, 2, 3, 4]


def broadcast_on(cluster, before):
    @named("broadcast")
    def rank(backend, comm, attempt):
        before(attempt, comm.rank)
        return float(comm.broadcast(backend.xp.full(2**17, 1.0 + comm.rank), 0).sum())

    def build(plan):
        attempts.append(workers.known)
        ranks = dict.fromkeys(plan.workers, (len(attempts),))
        return plan.fetch(plan.finish(plan.loop(rank, ranks)))

    workers, attempts = workers_for(cluster, "test"), []
    assert set(ClusterExecutor(workers).run("broadcast", build)) == {2**17}
    return attempts


def test_a_failure_of_ipc_links_the_workers_afresh_and_starts_again(team):
    def fail_once(attempt, rank):
        if (attempt, rank) == (1, 1):
            raise payload.IpcError("the mapping failed")

    first, second = broadcast_on(team, fail_once)
    assert first == second and first is not second


def share_one_gpu(**options):
    return mg.start(2, backend="cuda", CUDA_VISIBLE_DEVICES="0", stall_timeout=30, **options)


@pytest.mark.gpu
def test_a_real_ticket_that_cannot_be_opened(no_cluster):
    def spoil_tickets(attempt, rank):
        ipc = cuda_backend().ipc
        if (attempt, rank) == (1, 0):
            issue = ipc.issue
            ipc.issue = lambda x: issue(x)._replace(handle=bytes(64))

    with share_one_gpu() as cluster:
        with pytest.warns(UserWarning, match="through the host"):
            assert len(broadcast_on(cluster, spoil_tickets)) == 2
        assert cluster.snapshot()["workers"][1]["received"]["host"] >= 2**20


@pytest.mark.gpu
def test_a_real_capped_pool_is_read_and_closed_again(no_cluster):
    with share_one_gpu(rmm_pool_size="256MiB", rmm_maximum_pool_size="1GiB") as cluster:
        for _ in range(2):
            broadcast_on(cluster, lambda attempt, rank: None)
        assert cluster.snapshot()["workers"][1]["received"]["ipc"] == 2**21
        assert not any(cluster.client.run(lambda: len(cuda_backend().ipc._opened)).values())

from collections import defaultdict

import pytest

from benchmarks.projection.cases import Case
from benchmarks.projection.links import FAST, SLOW, Collective, Link, Links
from benchmarks.projection.projecting import project
from benchmarks.projection.replay import Replay
from benchmarks.projection.times import Kernel, Times
from benchmarks.projection.trace import Trace

LINKS = Links("test", Link(rate=100, latency=1), Link(rate=100, latency=1))
FREE = Kernel(alone=1, paired=1, beside=1, cost=0, host=0)


def kernel(seconds, beside=None, cost=None):
    return Kernel(seconds, seconds, beside or seconds, cost or seconds, 0)


def traces(count):
    return [Trace(pace=0) for _ in range(count)]


def seconds(ranks, links=LINKS, collective=FREE):
    return Replay([rank.operations for rank in ranks], links, collective).run()


def test_a_broadcast_waits_for_its_last_member_and_the_host_for_the_device():
    root, other = ranks = traces(2)
    root.spend(0.5)
    root.add("kernel", "panel", kernel(2))
    for number, rank in enumerate(ranks):
        rank.add("collective", detail=Collective("broadcast", number, (0, 1), 300))
    other.add("wait", after=other.point())
    other.spend(0.25)
    other.add("kernel", "update", kernel(4))
    assert seconds(ranks) == pytest.approx(0.5 + 2 + (1 + 3) + 0.25 + 4)


def test_an_urgent_kernel_and_a_product_slow_each_other_as_measured():
    (rank,) = ranks = traces(1)
    rank.add("kernel", "product", kernel(10))
    rank.stream = "panel"
    rank.add("kernel", "panel", kernel(2, beside=4, cost=1))
    assert seconds(ranks) == pytest.approx(10 + 1)
    rank.add("wait", after=rank.point())
    rank.spend(20)
    rank.add("wait")
    assert seconds(ranks) == pytest.approx(4 + 20)


def test_a_collective_takes_its_share_of_the_device_while_it_waits_too():
    early, late = ranks = traces(2)
    early.add("kernel", "product", kernel(20))
    late.spend(6)
    links = Links("test", Link(2**20, 1), Link(2**20, 1))
    for number, rank in enumerate(ranks):
        rank.stream = "communication"
        rank.add("collective", detail=Collective("broadcast", number, (0, 1), 2**20))
    assert seconds(ranks, links, FREE._replace(cost=0.25)) == pytest.approx(20 + (6 + 2) / 4)


def test_an_exchange_lasts_as_long_as_its_busiest_rank_needs():
    ranks, members = traces(3), (0, 1, 2)
    ranks[0].add("collective", detail=Collective("exchange", 0, members, 500, {}, {1: 100, 2: 400}))
    for number, size in ((1, 100), (2, 400)):
        call = Collective("exchange", number, members, size, {0: size})
        ranks[number].add("collective", detail=call)
    ranks[1].add("kernel", "update", kernel(1))
    assert seconds(ranks) == pytest.approx(1 + 5 + 1)


def test_processes_on_one_gpu_take_turns():
    ranks = traces(2)
    for rank, length in zip(ranks, (1, 3), strict=True):
        rank.add("kernel", "update", kernel(length))
    assert seconds(ranks, None) == pytest.approx(4)


def test_a_collective_that_a_member_never_reaches_is_an_error():
    ranks = traces(2)
    ranks[0].add("collective", detail=Collective("broadcast", 0, (0, 1), 8))
    with pytest.raises(RuntimeError, match="wait for ever"):
        seconds(ranks)


def test_times_are_linear_in_the_length_and_a_power_of_the_width():
    shapes = [(width, width * aspect) for width in (2, 8) for aspect in (1, 4)]
    rows = [
        {"kernel": "gemm", "width": width, "length": length, **kernel(length * width**2)._asdict()}
        for width, length in shapes
    ]
    for width, length in ((2, 5), (4, 10), (16, 160)):
        assert Times(rows).kernel("gemm", width, length).alone == pytest.approx(length * width**2)


class EvenTimes:
    """Every kernel takes 10 microseconds, and the host takes no time."""

    def __init__(self):
        self.calls = defaultdict(float)

    def kernel(self, name, width, length):
        return Kernel(1e-5, 1e-5, 1e-5, 1e-6, 0)

    def dask(self, workers):
        return 0


@pytest.mark.parametrize("method", ["Cholesky", "LU"])
@pytest.mark.parametrize("grid", [(1, 4), (2, 2)])
def test_the_real_code_replays_and_takes_longer_on_a_slower_link(method, grid):
    cases = (Case(method, 9000, 4, links, grid) for links in (FAST, SLOW, None))
    fast, slow, shared = (project(case, EvenTimes()) for case in cases)
    assert 0 < fast.seconds < slow.seconds
    assert fast.received == slow.received > 0
    assert sum(shared.spent.values()) == pytest.approx(shared.seconds)

"""The multimodular method under bad luck and under faults. On the CPU it runs as on a worker."""

import math

import numpy as np
import pytest

import multigpu as mg
from multigpu.backend import integers
from multigpu.exact import multimodular
from multigpu.runtime.execution.executor import executor_of
from tests.exact.oracles import canonical, digits, long_integers

UNLUCKY = 2**31 - 1


@pytest.fixture
def executor(here):
    return executor_of(here.put(np.ones(1)))


def solve(a, executor):
    return multimodular.by_primes(a, executor).primitive().columns().T.tolist()


def watch(monkeypatch, owner, name, change=lambda result: result):
    """The list of the function's results, which `change` may tamper with."""
    function, results = getattr(owner, name), []

    def watched(*args):
        results.append(change(function(*args)))
        return results[-1]

    monkeypatch.setattr(owner, name, watched)
    return results


def test_primes_that_divide_the_determinant_are_replaced(executor, monkeypatch):
    first = integers.primes(0, 6)
    a = digits(3, 5).astype(object)
    a[:, 1] *= math.prod(first[:3]) * first[5]
    rounds = watch(monkeypatch, multimodular, "eliminate")
    assert solve(a, executor) == canonical(a)
    assert {prime for lucky in rounds for prime in lucky} & set(first) == set(first[3:5])


@pytest.mark.parametrize(
    "a",
    [
        pytest.param([[UNLUCKY, -UNLUCKY, 0]], id="no rank"),
        pytest.param([[1, 2, 3], [1, 2 + UNLUCKY, 3]], id="too low a rank"),
        pytest.param([[1, 2, 3], [1, 2 + UNLUCKY, 4]], id="too late a pivot"),
    ],
)
def test_pivots_from_an_unlucky_prime_fail_the_proof(executor, monkeypatch, a):
    a, draws = np.array(a), [2**30 + 3, UNLUCKY]
    monkeypatch.setattr(multimodular, "random_prime", draws.pop)
    assert solve(a, executor) == canonical(a)
    assert not draws
    monkeypatch.setattr(multimodular, "random_prime", lambda: UNLUCKY)
    with pytest.raises(mg.MultiGPUError, match="failed its proof"):
        solve(a, executor)


@pytest.mark.parametrize("entry", [(0, 0, 0), (-1, -1, -2), (1, 2, -1)])
def test_one_corrupted_residue_fails_the_proof(executor, monkeypatch, entry):
    def corrupt(residues):
        residues[entry] ^= 1
        return residues

    watch(monkeypatch, executor.backend.modular(), "solve", corrupt)
    with pytest.raises(mg.MultiGPUError, match="failed its proof"):
        solve(long_integers(4, 7, 72), executor)


@pytest.mark.parametrize("stage", ["solve", "combine"])
def test_a_device_that_gives_only_zeros_fails_the_proof(executor, monkeypatch, stage):
    watch(monkeypatch, executor.backend.modular(), stage, lambda result: result * 0)
    with pytest.raises(mg.MultiGPUError, match="failed its proof"):
        solve(digits(4, 7), executor)


def test_a_small_answer_takes_few_primes_whatever_the_bound(executor, monkeypatch):
    a = np.triu(digits(60, 60) * 100, 1) + np.identity(60, int)
    a = np.hstack([a, a @ digits(60, 3)])
    rounds = watch(monkeypatch, multimodular, "eliminate")
    assert solve(a, executor) == canonical(a)
    assert [len(lucky) for lucky in rounds] == [4]


def test_a_determinant_that_reaches_hadamards_bound(executor):
    for bits in range(50, 60):
        a = np.array([[2**bits - 1, 0, 1], [0, 1 - 2**bits, 1]])
        assert solve(a, executor) == canonical(a)


def test_work_that_is_cut_into_many_tasks(executor, monkeypatch):
    monkeypatch.setattr(multimodular, "_TASK_WORDS", 100)
    tasks = watch(monkeypatch, executor.backend.modular(), "combine")
    a = long_integers(5, 12, 64)
    assert solve(a, executor) == canonical(a)
    assert len(tasks) > 4

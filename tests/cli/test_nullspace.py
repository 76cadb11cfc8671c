import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.cli.main import main
from multigpu.files import formats

BIG = 2**53 + 1


@pytest.fixture
def alone(no_cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (
        main(["nullspace", "--backend", "cpu", *line.split()]),
        *capsys.readouterr(),
    )


@pytest.mark.parametrize("ending", formats.ALL)
def test_no_format_goes_through_floats(alone, ending):
    a = np.array([[BIG, -1], [0, 0]])
    mg.save(f"a{ending}", scipy.sparse.csr_array(a) if ending == ".npz" else a)
    assert alone(f"a{ending}")[1].splitlines()[1:] == [f"1 {BIG}"]
    if ending != ".npz":
        assert alone(f"a{ending} -o n{ending}")[0] == 0
        assert mg.to_numpy(mg.load(f"n{ending}")).tolist() == [[1], [BIG]]


def test_more_digits_than_python_prints(alone):
    digits, limit = "1" + "0" * 4999 + "1", sys.get_int_max_str_digits()
    Path("a.csv").write_text(f"{digits};-1\n")
    assert alone("a.csv")[1].splitlines()[1:] == [f"1 {digits}"]
    assert json.loads(alone("a.csv --json")[1], parse_int=str)["vectors"] == [["1", digits]]
    assert alone("a.csv -o n.txt")[0] == 0 and Path("n.txt").read_text() == f"1\n{digits}\n"
    status, _, err = alone("a.csv -o n.npy")
    assert status == 2 and "beyond 64 bits" in err
    assert sys.get_int_max_str_digits() == limit


def test_a_trivial_null_space_and_a_fraction(alone):
    Path("a.txt").write_text("1 0\n0 1\n")
    assert "rank 2: found 0 vectors" in alone("a.txt -o n.mtx")[1]
    assert mg.load("n.mtx").shape == (2, 0)
    Path("a.txt").write_text("1 0\n0 0.5\n")
    assert alone("a.txt") == (
        2,
        "",
        "multigpu: a.txt, line 2: expected a whole number, not '0.5'\n",
    )


@pytest.mark.parametrize("scale", [1, 2**70])
def test_on_workers(command, cluster, scale):
    mg.save("a.csv", [[2 * scale, 3 * scale, 5 * scale]])
    report = json.loads(command("nullspace a.csv --no-lattice --json")[1])
    assert (report["rank"], report["vectors"]) == (1, [[-3, 2, 0], [-5, 0, 2]])
    basis = np.array(json.loads(command("nullspace a.csv --json")[1])["vectors"])
    assert abs(np.cross(*basis)).tolist() == [2, 3, 5]

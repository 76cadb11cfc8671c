import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import multigpu as mg
from multigpu.cli.progress import Progress
from tests.support import eventually, random, stored_keys

LINE = "expm a.npy --chunk-size 1KiB --json -o"
CHUNKS = 12

STALLING = """
import pathlib, sys, time
from multigpu.cli import expm, main

def stall(*arguments, count=expm._count_not_finite, here=pathlib.Path.cwd()):
    while len(list(here.glob("*/*/scratch/done-*"))) >= 3 and (here / "stall").exists():
        time.sleep(0.05)
    return count(*arguments)

expm._count_not_finite = stall
main.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def stack(command):
    np.save("a.npy", random((8 * CHUNKS, 4, 4)))


def contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


def receipts():
    return list(Path().glob("x.zarr.partial/*/scratch/done-*"))


def test_a_killed_job_goes_on_to_the_same_bytes(command, cluster):
    arguments = *f"{LINE} x.zarr".split(), "--scheduler", cluster.client.scheduler.address
    Path("stall").touch()
    job = subprocess.Popen([sys.executable, "-c", STALLING, *arguments])
    try:
        assert eventually(lambda: len(receipts()) >= 3, 60)
        status, _, err = command(LINE, "x.zarr --resume")
    finally:
        job.kill()
        job.wait()
        eventually(lambda: not any("save" in str(key) for key in cluster.client.who_has()))
        Path("stall").unlink()
    assert status == 2 and "another job" in err
    assert eventually(lambda: not any("save" in str(key) for key in stored_keys(cluster)))
    with pytest.raises(mg.FormatError, match="unfinished"):
        mg.load("x.zarr")
    assert "--resume" in command(LINE, "x.zarr")[2]

    first = receipts()[0]
    (first.parents[1] / "store" / f"c.{int(first.name.split('.')[1]) // 8}.0.0").write_text("torn")
    kept, since = len(receipts()) - 1, time.time()
    report = json.loads(command(LINE, "x.zarr --resume --workers 1")[1])
    assert 2 <= report["chunks_resumed"] == kept < report["chunks"] == CHUNKS
    tasks = [task for task in cluster.snapshot()["tasks"] if task["started"] > since]
    assert sum(task["operation"] == "expm" for task in tasks) == CHUNKS - kept
    assert json.loads(command(LINE, "x.zarr --resume")[1])["chunks_resumed"] == CHUNKS

    assert command(LINE, "unbroken.zarr")[0] == 0
    assert contents("x.zarr") == contents("unbroken.zarr")
    assert sorted(os.listdir()) == ["a.npy", "unbroken.zarr", "x.zarr"]


@pytest.fixture
def terminated(command, monkeypatch):
    """Runs a command line until it has finished a chunk."""

    def run(*line):
        with monkeypatch.context() as patch:
            patch.setattr(
                Progress, "show", lambda _, n, of: n and signal.raise_signal(signal.SIGTERM)
            )
            assert command(*line) == (143, "", "multigpu: terminated\n")

    return run


def test_only_the_same_job_is_resumed(command, terminated):
    terminated(LINE, "x.zarr")
    status, _, err = command(LINE, "x.zarr --resume --chunk-size 2KiB")
    assert status == 2 and "--chunk-size changed" in err

    before = os.stat("a.npy")
    np.save("a.npy", np.zeros((8 * CHUNKS, 4, 4)))
    os.utime("a.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    status, _, err = command(LINE, "x.zarr --resume --overwrite")
    assert status == 2 and "the input A changed" in err and receipts()

    assert json.loads(command(LINE, "x.zarr --overwrite")[1])["chunks_resumed"] == 0
    assert (mg.to_numpy(mg.load("x.zarr")) == np.eye(4)).all()
    np.save("a.npy", np.ones((1, 1, 1)))
    assert "the input A changed" in command(LINE, "x.zarr --resume")[2]


@pytest.fixture
def unpublished(command, monkeypatch):
    """Runs a job that fails after its last chunk. Returns the folder of its run."""

    def run(line, name):
        with monkeypatch.context() as patch:
            patch.delattr("multigpu.files.zarr_writer.ZarrTarget.finish")
            assert command(line, name)[0] == 1
        (folder,) = Path(f"{name}.partial").glob("run-*")
        return folder

    return run


def spoil(store, other):
    """Damage six of the chunks, each in its own way."""
    chunks = [store / f"c.{i}.0.0" for i in range(6)]
    data = [chunk.read_bytes() for chunk in chunks]
    foreign = (other / "c.4.0.0").read_bytes()
    wrong = bytes(len(data[0])), bytes(8) + data[1][8:], data[3], data[2], foreign
    for chunk, content in zip(chunks, wrong, strict=False):
        chunk.write_bytes(content)
    chunks[5].unlink()


def test_no_chunk_or_receipt_is_kept_unchecked(command, unpublished):
    np.save("b.npy", 2 * np.load("a.npy"))
    run, other = unpublished(LINE, "x.zarr"), unpublished(LINE.replace("a.n", "b.n"), "y.zarr")
    spoil(run / "store", other / "store")
    for name in "store/c.6.0.0", "scratch/done-.48.0.0":
        shutil.copy(other / name, run / name)
    shutil.copy(run / "scratch/done-.88.0.0", run / "scratch/done-.56.0.0")
    (run / "scratch/done-.64.0.0").write_bytes(bytes(100))
    altered = run / "scratch/done-.72.0.0"
    altered.write_text(altered.read_text().replace('"not_finite": 0', '"not_finite": 5'))
    report = json.loads(command(LINE, "x.zarr --resume")[1])
    assert (report["chunks_resumed"], report["not_finite"]) == (2, 0)
    assert command(LINE, "unbroken.zarr")[0] == 0
    assert contents("x.zarr") == contents("unbroken.zarr")

    (other / "job.json").write_bytes(bytes(100))
    status, _, err = command(LINE.replace("a.n", "b.n"), "y.zarr --resume")
    assert status == 2 and "job.json is damaged" in err and "--overwrite" in err


def test_a_finished_output_is_checked_and_repaired(command):
    mg.save("other.zarr", mg.load("a.npy", chunks=(8, 4, 4)))
    assert command(LINE, "x.zarr")[0] == 0
    whole, store = contents("x.zarr"), Path("x.zarr")
    for damage, flags, kept in [
        (lambda: spoil(store, Path("other.zarr")), "", CHUNKS - 6),
        (lambda: (store / "c.7.0.0").write_bytes(b"\1" * 8 + whole["c.7.0.0"][8:]), "", CHUNKS - 1),
        (lambda: shutil.copy("other.zarr/multigpu.crc32c", store), "", 0),
        (lambda: (store / "zarr.json").write_text("{"), "--overwrite", 0),
    ]:
        damage()
        if flags:
            status, _, err = command(LINE, "x.zarr --resume")
            assert status == 2 and "damaged" in err and flags in err
        status, out, err = command(LINE, "x.zarr --resume", flags)
        assert (status, json.loads(out)["chunks_resumed"], contents(store)) == (0, kept, whole)
        assert ("computed again" in err) == (not flags)
    assert sorted(os.listdir()) == ["a.npy", "other.zarr", "x.zarr"]


def test_a_damaged_solution_is_computed_again(command):
    np.save("a.npy", np.diag([2.0, 4]))
    assert command("solve a.npy -o x.zarr")[0] == 0
    chunk = Path("x.zarr/c.0")
    chunk.write_bytes(bytes(8) + chunk.read_bytes()[8:])
    assert command("solve a.npy -o x.zarr --resume")[0] == 0
    assert mg.to_numpy(mg.load("x.zarr")).tolist() == [1, 1]


def test_a_terminated_job_leaves_no_part_of_a_npy_file(terminated):
    terminated(LINE, "x.npy")
    assert os.listdir() == ["a.npy"]


def test_another_file_with_the_same_times_is_another_input(command):
    os.link("a.npy", "b.npy")
    assert command(LINE, "x.zarr")[0] == 0
    assert "the input A changed" in command(LINE.replace("a.npy", "b.npy"), "x.zarr --resume")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("expm x.zarr -o x.zarr --resume", "also an input"),
        ("expm link.zarr -o x.zarr --resume", "also an input"),
        ("expm link.zarr -o link.zarr --resume", "also an input"),
        ("expm x.zarr/a.npy -o x.zarr", "inside"),
        ("expm link.zarr -o x.zarr/y.zarr", "inside"),
    ],
)
def test_an_output_does_not_consume_its_input(command, line, message):
    mg.save("x.zarr", np.load("a.npy"))
    os.rename("a.npy", "x.zarr/a.npy")
    os.symlink("x.zarr", "link.zarr")
    before = contents("x.zarr")
    status, _, err = command(line, "--overwrite")
    assert (status, contents("x.zarr")) == (2, before)
    assert message in err

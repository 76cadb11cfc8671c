import asyncio
import json

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr

import multigpu as mg
from multigpu.files import chunking, folder
from tests.support import random

pytestmark = pytest.mark.usefixtures("no_cluster")


@pytest.fixture
def saved(tmp_path):
    mg.save(tmp_path / "x.zarr", da.from_array(np.arange(12.0).reshape(6, 2), (2, 2)))
    return tmp_path / "x.zarr"


def edit(path, **fields):
    (path / "zarr.json").write_text(
        json.dumps(json.loads((path / "zarr.json").read_text()) | fields)
    )


@pytest.mark.parametrize(
    "options", [{}, {"shards": (4, 4)}, {"zarr_format": 2, "order": "F", "dtype": ">f8"}]
)
def test_other_programs_stores_may_leave_chunks_out(tmp_path, options):
    x = np.r_[random((4, 5)), np.zeros((5, 5))]
    options = {"shape": x.shape, "chunks": (2, 2), "dtype": float, "fill_value": 0, **options}
    zarr.create_array(tmp_path / "x", **options)[:] = x
    np.testing.assert_array_equal(mg.to_numpy(mg.load(tmp_path / "x")), x, strict=True)


@pytest.mark.parametrize("shape", [(37, 4, 4), (50, 31), (1001,)])
def test_large_chunks_are_stored_in_pieces(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(chunking, "PIECE_BYTES", 512)
    for i, x in enumerate(
        [random(shape), da.from_array(random(shape), 24 * 8 ** (len(shape) == 1))]
    ):
        mg.save(tmp_path / f"{i}.zarr", x)
        stored = zarr.open_array(tmp_path / f"{i}.zarr")
        assert np.prod(stored.chunks) <= 64
        np.testing.assert_array_equal(stored[:], x)


@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped"])
def test_a_damaged_chunk_of_ours_is_never_read_as_numbers(saved, damage):
    earlier, chunk = mg.load(saved), saved / "c.1.0"
    data = chunk.read_bytes()
    chunk.unlink()
    if damage != "missing":
        chunk.write_bytes(data[:-8] if damage == "truncated" else b"\1" + data[1:])
    with pytest.raises(mg.FormatError, match=r"x\.zarr.*chunk"):
        mg.to_numpy(earlier)
    if damage != "flipped":
        with pytest.raises(mg.FormatError, match=r"chunk c\.1\.0 is missing or truncated"):
            mg.load(saved)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [10**9, 10**9]}, "64 TiB"),
        ({"shape": [10**9, 2]}, "500,000,000 chunks"),
        ({"shape": [10**8, 2]}, "metadata is not what was saved"),
        ({"shape": "six"}, "metadata is damaged"),
        ({"attributes": {"multigpu": {"format": 3}}}, "version 3.*upgrade multigpu"),
        ({"attributes": {"multigpu": 1}}, "attributes are damaged"),
    ],
)
def test_impossible_metadata_is_refused(saved, fields, message):
    edit(saved, **fields)
    with pytest.raises(mg.FormatError, match=message):
        mg.load(saved)


def test_saving_works_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        mg.save(tmp_path / "x.zarr", [1, 2])

    asyncio.run(cell())
    assert mg.to_numpy(mg.load(tmp_path / "x.zarr")).tolist() == [1, 2]


def test_pickles_groups_and_other_folders_are_refused(tmp_path):
    options = {"shape": (2,), "dtype": float, "zarr_format": 2}
    zarr.create_array(tmp_path / "p.zarr", compressors=numcodecs.Pickle(), **options)
    zarr.create_group(tmp_path / "g.zarr").create_array("inside", shape=(2,), dtype=float)
    (tmp_path / "e.zarr").mkdir()
    for name, message in ("p", "unpickled"), ("g", "group.*: inside"), ("e", "no zarr.json"):
        with pytest.raises(mg.FormatError, match=message):
            mg.load(tmp_path / f"{name}.zarr")


def test_overwrite_removes_no_folder_but_a_zarr_one(tmp_path):
    for name in ("a.zarr", "b.zarr.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "thesis").write_text("precious")
        with pytest.raises(FileExistsError):
            mg.save(tmp_path / name.removesuffix(".partial"), [1], overwrite=True)
        assert [file.name for file in (tmp_path / name).iterdir()] == ["thesis"]


def test_a_store_that_is_being_written_is_neither_loaded_nor_written_twice(tmp_path):
    with folder.drafting(tmp_path / "x.zarr", overwrite=False):
        with pytest.raises(mg.FormatError, match="unfinished"):
            mg.load(tmp_path / "x.zarr")
        with pytest.raises(FileExistsError, match="another job"):
            mg.save(tmp_path / "x.zarr", [1], overwrite=True)

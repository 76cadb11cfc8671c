"""No piece of a saved array or factor passes for another."""

import hashlib
import itertools
import json
import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr

import multigpu as mg
from multigpu.files import chunking
from multigpu.files.manifest import MANIFEST
from tests.support import definite, random

FIXTURES = Path(__file__).parent
KINDS = [np.asarray, mg.Cholesky, mg.LU, mg.QR, mg.LDL]


def save(path, kind, seed=0):
    a = np.random.default_rng(seed).standard_normal((4, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "PIECE_BYTES", 64)
        mg.save(path, kind(a @ a.T))
    return path


def read(path):
    found = mg.load(path)
    return mg.to_numpy(found) if isinstance(found, da.Array) else found


def files_in(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def swap(first, second):
    between = first.rename(first.with_name("between"))
    second.rename(first)
    between.rename(second)


def edit(path, change):
    change(fields := json.loads((path / "zarr.json").read_text()))
    (path / "zarr.json").write_text(json.dumps(fields))


def as_format_1(path):
    """Format 1 has the same chunks, and nothing that ties them together."""

    def strip(fields):
        ours = fields["attributes"]["multigpu"]
        for name in "seal", "manifest", "layout", "arrays":
            ours.pop(name, None)
        ours["format"] = 1

    for metadata in path.rglob("zarr.json"):
        edit(metadata.parent, strip)
        metadata.with_name(MANIFEST).unlink(missing_ok=True)
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_every_file_is_tied_to_its_save_and_its_place(no_cluster, tmp_path, kind):
    ours = files_in(path := save(tmp_path / "x.zarr", kind))
    theirs = files_in(save(tmp_path / "y.zarr", kind, seed=1))
    for name, data in ours.items():
        moved = (
            other
            for place, other in ours.items()
            if other != data and (place.name == name.name or len(other) == len(data))
        )
        for wrong in {theirs[name], data[:-1], bytes(len(data)), *itertools.islice(moved, 2), None}:
            (path / name).unlink()
            if wrong is not None:
                (path / name).write_bytes(wrong)
            if wrong != data:
                with pytest.raises(mg.FormatError, match=r"x\.zarr"):
                    mg.load(path)
            (path / name).write_bytes(data)
    read(path)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_every_array_of_a_factor_is_tied_to_its_save_and_its_place(no_cluster, tmp_path, kind):
    path, other = save(tmp_path / "x.zarr", kind), save(tmp_path / "y.zarr", kind, seed=1)
    members = sorted(member for member in path.iterdir() if member.is_dir())
    pairs = [*((m, other / m.name) for m in members), *itertools.combinations(members, 2)]
    for first, second in (pair for pair in pairs if files_in(pair[0]) != files_in(pair[1])):
        swap(first, second)
        with pytest.raises(mg.FormatError, match="belongs to another place or save"):
            mg.load(path)
        swap(first, second)


@pytest.mark.parametrize("kind", [np.asarray, mg.LU])
def test_metadata_that_asks_for_fewer_checks_is_refused(no_cluster, tmp_path, kind):
    path = save(tmp_path / "x.zarr", kind)
    zarr.create_array(tmp_path / "plain", shape=(4, 4), dtype=float)
    for source in tmp_path / "plain", as_format_1(save(tmp_path / "y.zarr", kind)):
        shutil.copy(source / "zarr.json", path)
        with pytest.raises(mg.FormatError, match=r"x\.zarr"):
            mg.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields.update(shape=[2, 4]),
        lambda fields: fields.update(data_type="int64", fill_value=0),
        lambda fields: fields["codecs"][0].update(configuration={"endian": "big"}),
        lambda fields: fields["chunk_grid"].update(configuration={"chunk_shape": [4, 2]}),
        lambda fields: fields["attributes"]["multigpu"].update(format=1),
    ],
)
def test_altered_metadata_is_refused(no_cluster, tmp_path, change):
    edit(path := save(tmp_path / "x.zarr", np.asarray), change)
    with pytest.raises(mg.FormatError, match="not what was saved"):
        mg.load(path)


def test_an_altered_inertia_is_refused(no_cluster, tmp_path):
    path = shutil.copytree(FIXTURES / "format-2" / "ldl.zarr", tmp_path / "x.zarr")
    edit(path, lambda fields: fields["attributes"]["multigpu"].update(inertia=[2, 1, 0]))
    with pytest.raises(mg.FormatError, match="not what was saved"):
        mg.load(path)


def test_chunks_that_change_places_after_loading_are_refused(lazy, tmp_path):
    x = mg.load(path := save(tmp_path / "x.zarr", np.asarray), chunks=2)
    swap(path / "c.0.0", path / "c.1.0")
    with pytest.raises(mg.FormatError, match="belongs to another place"):
        mg.to_numpy(x)


@pytest.mark.parametrize("kind", [mg.Cholesky, mg.QR])
def test_the_workers_refuse_a_factor_that_is_zeroed_inside(cluster, tmp_path, kind):
    mg.save(path := tmp_path / "x.zarr", kind(definite(6)))
    (chunk,) = path.glob("[LQ]/c.0.0")
    chunk.write_bytes(bytes(16) + chunk.read_bytes()[16:])
    with pytest.raises(mg.FormatError, match="is damaged"):
        mg.load(path, block=2)


def test_zarr_may_annotate_an_array_and_must_disown_one_that_it_alters(no_cluster, tmp_path):
    x = read(path := save(tmp_path / "x.zarr", np.asarray))
    array = zarr.open_array(path)
    array.attrs["units"] = "m"
    np.testing.assert_array_equal(read(path), x)
    array[0] = x[0] = 7
    with pytest.raises(mg.FormatError, match=f"remove its attribute 'multigpu' and .*{MANIFEST}"):
        mg.load(path)
    del array.attrs["multigpu"]
    (path / MANIFEST).unlink()
    np.testing.assert_array_equal(read(path), x)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        (mg.LU, "x.zarr/L", "x.zarr/U"),
        (mg.LU, "x.zarr/U", "y.zarr/U"),
        (mg.LU, "x.zarr/L/c.1.0", "y.zarr/L/c.1.0"),
        (mg.Cholesky, "x.zarr/L/c.0.0", "x.zarr/L/c.1.0"),
        (mg.QR, "x.zarr/Q", "x.zarr/R"),
        (mg.QR, "x.zarr/Q/c.0.0", "y.zarr/Q/c.0.0"),
        (mg.LDL, "x.zarr/A", "y.zarr/A"),
    ],
)
def test_format_1_is_checked_by_its_mathematics(no_cluster, tmp_path, kind, first, second):
    for seed, name in enumerate("xy"):
        mg.load(as_format_1(save(tmp_path / f"{name}.zarr", kind, seed)))
    swap(tmp_path / first, tmp_path / second)
    with pytest.raises(mg.FormatError, match=r"is damaged|not those of one factor"):
        mg.load(tmp_path / "x.zarr")


@pytest.mark.parametrize("kind", [mg.LU, mg.QR, mg.LDL])
def test_those_checks_pass_a_matrix_that_is_graded_and_singular(no_cluster, tmp_path, kind, dtype):
    a = random((20, 20), dtype)
    a = ((a + a.conj().T) * np.outer(*[np.r_[0, np.geomspace(1e-4, 1e4, 19)]] * 2)).astype(dtype)
    mg.save(path := tmp_path / "x.zarr", kind(a))
    assert mg.load(as_format_1(path)).shape == (20, 20)


def test_an_array_opens_for_ever_in_either_format(no_cluster, tmp_path):
    """Never write this folder again."""
    path = FIXTURES / "format-2" / "array.zarr"
    for folder in path, as_format_1(shutil.copytree(path, tmp_path / "x.zarr")):
        np.testing.assert_array_equal(read(folder), np.arange(15.0).reshape(5, 3), strict=True)


def test_format_2_is_as_the_manual_defines_it(no_cluster, tmp_path):
    def seal(ours):
        others = {name: ours[name] for name in ours if name != "seal"}
        text = json.dumps(others, sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    group = zarr.open_group(path := save(tmp_path / "x.zarr", mg.LU), mode="r")
    ours, lower = group.attrs["multigpu"], group["L"].attrs["multigpu"]
    assert (ours["format"], ours["seal"], ours["arrays"]["L"]) == (2, seal(ours), seal(lower))
    listed = b"".join(chunk.read_bytes()[-4:] for chunk in sorted(path.glob("L/c.*")))
    assert listed == (path / "L" / "multigpu.crc32c").read_bytes()
    assert lower["manifest"] == hashlib.sha256(listed).hexdigest()
    assert sorted(group.array_keys()) == ["L", "U", "norm", "perm"]
    assert group["L"].metadata.dimension_names == ("dim_0_4", "dim_1_4")  # which xarray needs

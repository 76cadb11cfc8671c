"""Zarr variables with the metadata that xarray gives them."""

import numpy as np
import pytest
import zarr

import multigpu as mg

NAN = np.nan
PACKED = {"scale_factor": 0.5, "add_offset": 3.0}


def write(path, version, dtype, stored, fill=None, **attributes):
    """`fill` is xarray's _FillValue, or a pair of its forms in Zarr 2 and Zarr 3."""
    fill = fill[version - 2] if isinstance(fill, tuple) else fill
    if version == 2:
        options = {"fill_value": fill}
        attributes["_ARRAY_DIMENSIONS"] = ["x"]
    else:
        options = {"dimension_names": ["x"]}
        attributes |= {} if fill is None else {"_FillValue": fill}
    data = np.array(stored, dtype)
    options |= {"chunks": (2,), "zarr_format": version, "attributes": attributes}
    zarr.create_array(path, shape=data.shape, dtype=dtype, **options)[:] = data
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "stored", "attributes", "expected"),
    [
        ("i2", [0, 0, -32768, 5], {**PACKED, "fill": -32768}, np.r_[3, 3, NAN, 5.5]),
        (">i2", [1, 2], {"scale_factor": [2]}, np.r_[2.0, 4]),
        ("f4", [1, NAN], {"add_offset": 2.0, "fill": (NAN, "AAAAAAAA+H8=")}, np.float32([3, NAN])),
        ("f8", [-9999, 0], {"fill": (-9999.0, "AAAAAICHw8A=")}, np.r_[NAN, 0]),
        ("f4", [1e20, np.inf], {"missing_value": [1e20, 1e300]}, np.float32([NAN, np.inf])),
        ("c16", [-1, 1j], {"fill": (-1 + 0j, ["AAAAAAAA8L8=", "AAAAAAAAAAA="])}, np.r_[NAN, 1j]),
        ("i4", [1, 2, 3], {"missing_value": [1.0, 2.5], "fill": 3}, np.r_[NAN, 2, NAN]),
        ("i2", [0, 0, 1], {"fill": 0}, np.float32([NAN, NAN, 1])),
        ("i8", [1 - 2**63, 2**60], {"fill": 1 - 2**63}, np.r_[NAN, 2.0**60]),
        ("i1", [-56, 1], {"_Unsigned": "true"}, np.uint8([200, 1])),
        ("i1", [-56, -1], {"_Unsigned": "true", "fill": -1, **PACKED}, np.r_[103, NAN]),
        ("i1", [-56, -1], {"_Unsigned": "true", "missing_value": 255}, np.float32([200, NAN])),
        ("u1", [200, 1], {"_Unsigned": "false"}, np.int8([-56, 1])),
        ("i8", [0, 0, 2**62 + 1], {}, np.int64([0, 0, 2**62 + 1])),
    ],
)
def test_the_values_are_decoded(no_cluster, tmp_path, version, dtype, stored, attributes, expected):
    x = mg.load(write(tmp_path / "v", version, dtype, stored, **attributes), chunks=3)
    assert x.dtype == expected.dtype
    np.testing.assert_array_equal(mg.to_numpy(x), expected, strict=True)


def test_the_workers_decode(cluster, tmp_path):
    x = mg.load(write(tmp_path / "v", 3, "i2", [2, -1, 4], fill=-1, **PACKED), chunks=2)
    np.testing.assert_array_equal(mg.to_numpy(x), [4, NAN, 5])


@pytest.mark.parametrize(
    ("dtype", "stored", "attributes", "message"),
    [
        ("i2", [1], {"scale_factor": "0.5"}, "scale_factor must be a number, not '0.5'"),
        ("i2", [1], {"add_offset": [1, 2]}, "add_offset must be one finite number"),
        ("i2", [1], {"add_offset": None}, "add_offset must be one finite number, not None"),
        ("i2", [1], {"missing_value": "none"}, "missing_value must be a number"),
        ("f8", [1], {"fill": "-9999"}, "_FillValue must be a number"),
        ("i2", [1], {"_Unsigned": "maybe"}, "_Unsigned must be 'true' or 'false'"),
        ("i8", [2**62 + 1], {"fill": -1}, "would round its integers"),
        ("f4", [1e30], {"scale_factor": 1e30}, "beyond the range of float32"),
    ],
)
def test_what_cannot_be_decoded_is_refused(
    no_cluster, tmp_path, dtype, stored, attributes, message
):
    with pytest.raises(mg.FormatError, match=message):
        mg.to_numpy(mg.load(write(tmp_path / "v", 3, dtype, stored, **attributes)))

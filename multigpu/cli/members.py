"""Several arrays in one output: a plain Zarr group, or NumPy's .npz."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.files import folder, formats, output
from multigpu.files.blocks import write_blocks
from multigpu.files.zarr_writer import ZarrTarget, evenly_chunked

ENDINGS = formats.ZARR, formats.NPZ
_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def check_room(nbytes: int, path: Path) -> None:
    """An .npz file is written by the client, which holds all its arrays meanwhile."""
    if formats.ending_of(path) == formats.NPZ and nbytes > (free := CPU.memory().free):
        raise mg.OutOfMemoryError(nbytes, free, f"the host, for {path} in place of a .zarr,")


def write(path: Path, arrays: Mapping[str, Array], *, overwrite: bool, **facts: object) -> None:
    """All the arrays appear, or none. Each array of a group records the `facts`."""
    if formats.ending_of(path) == formats.NPZ:
        check_room(sum(x.nbytes for x in arrays.values()), path)
        here: dict[str, Any] = {name: mg.to_numpy(x) for name, x in arrays.items()}
        with output.writing(path, [formats.NPZ], overwrite=overwrite) as file:
            np.savez(file, **here)
        return
    with folder.drafting(path, overwrite=overwrite) as draft:
        for name, x in arrays.items():
            store = ZarrTarget(draft, x := evenly_chunked(x), name)
            store.finish(notes := write_blocks(x, store), chunks=len(notes), **facts)
        with output.writing(draft.store / "zarr.json", [".json"], overwrite=False) as file:
            file.write(json.dumps(_GROUP, indent=2).encode())

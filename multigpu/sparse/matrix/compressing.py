"""Compressing lazy blocks as they are made, so that dense ones are never all held."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

import dask
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from multigpu.sparse.matrix import csr, inputs
from multigpu.sparse.matrix.block import Box


def lazily(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Give each row of lazy blocks as a delayed `Box`. Any other row is one block, which stays."""
    name, tasks, blocks = f"compress-{uuid.uuid4().hex}", dict[Any, Task](), []
    for i, row in enumerate(rows):
        if dask.is_dask_collection(row[0]):
            for j, block in enumerate(map(dask.delayed, row)):
                tasks[name, i, j] = Task((name, i, j), compressed, TaskRef(block.key), i)
                blocks.append(block)
            parts = List(*(TaskRef((name, i, j)) for j in range(len(row))))
            tasks[name, i] = Task((name, i), _abreast, parts)
    graph = HighLevelGraph.from_collections(name, tasks, blocks)
    if not any(layer.annotations for layer in graph.layers.values()):
        # Each delayed block may have its own layer, and Dask culls each for all the keys.
        graph = HighLevelGraph.from_collections(name, graph.to_dict())
    return [
        Delayed((name, i), graph, layer=name) if (name, i) in tasks else row[0]
        for i, row in enumerate(rows)
    ]


def compressed(block: Any, number: int) -> Box:
    return block if isinstance(block, Box) else Box(inputs.compressed(block, f"block {number}"))


def _abreast(parts: list[Box]) -> Box:
    return Box(csr.abreast([part.value for part in parts]))

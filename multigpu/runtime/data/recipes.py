"""A lazy array's chunks as recipes, which a run follows when it reads them, keeping none."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
from dask.delayed import Delayed
from dask.sizeof import sizeof
from dask.task_spec import DataNode
from distributed import futures_of

from multigpu.backend.protocol import Array
from multigpu.runtime import dask_compat
from multigpu.runtime.data.operands import is_dask, is_stored
from multigpu.runtime.execution.plan import Plan, Source, grid
from multigpu.runtime.execution.supervisor import ANNOTATION

LAZY = "lazy"
"""The holder of a chunk that is only a recipe."""


@dataclass(frozen=True)
class Recipe:
    """The tasks that only one chunk needs, and the keys of the results that it shares."""

    key: Any
    tasks: Mapping[Any, Any]
    shared: Sequence[Any]
    values: Sequence[Any] = ()

    def given(self, *values: Any) -> Recipe:
        return replace(self, values=values)

    def follow(self) -> Array:
        shared = {k: DataNode(k, x) for k, x in zip(self.shared, self.values, strict=True)}
        # A task may change its arguments, as one that draws from a random generator does.
        return dask.get({**copy.deepcopy(self.tasks), **shared}, self.key)


def streamed(plan: Plan, x: Array, work: int) -> Source | None:
    """Return `x` as recipes if it is lazy, and exceeds the devices beside `work` more bytes.

    What the recipes share is computed first. If that is much, as in ``a + a.T``, it returns None,
    as it does if the tasks need a scheduler.
    """
    count, room = len(plan.workers), len(plan.workers) * plan.capacity
    if not is_dask(x) or x.nbytes <= max(room - work, room // 8) or is_stored(x):
        return None
    if work > room:  # What fits nowhere is refused before its graph, which may be vast, is read.
        plan.reserve(dict.fromkeys(plan.workers, work // count), at_once=0)
    futures = {future.key: future for future in futures_of(x)}
    graph = {key: task for key, task in dask_compat.tasks_of(x).items() if key not in futures}
    if any(map(dask_compat.is_barrier, graph.values())) or any(
        map(_is_bound, x.dask.layers.values())
    ):
        return None
    if not (recipes := _recipes(graph, {place: (x.name, *place) for place in grid(x.chunks)})):
        return None
    shared = list({key: None for recipe in recipes.values() for key in recipe.shared})
    tasks = (task for recipe in recipes.values() for task in recipe.tasks.values())
    data = sum(sizeof(task.value) for task in tasks if isinstance(task, DataNode))
    if data + sum(dask_compat.chunk_bytes(x, key) for key in shared) > plan.capacity // 8:
        return None
    lazy = [futures.get(k) or Delayed(k, dask_compat.culled(graph, k)) for k in shared]
    values = dict(zip(shared, plan.compute(lazy), strict=True))
    blocks = {
        place: (plan.inline(recipe.given, *(values[key] for key in recipe.shared)), LAZY)
        for place, recipe in recipes.items()
    }
    return Source(x.chunks, blocks)


def _is_bound(layer: Any) -> bool:
    """Whether the caller has asked for retries, resources or workers. `Cluster.using` may pass."""
    asked = set(layer.annotations or ())
    return bool(asked & {"retries", "resources"}) or (
        "workers" in asked and ANNOTATION not in asked
    )


def _recipes(graph: Mapping[Any, Any], keys: Mapping[Any, Any]) -> dict[Any, Recipe] | None:
    users, stack = Counter(keys.values()), list(keys.values())
    while stack:
        if (task := graph.get(stack.pop())) is not None:
            users.update(task.dependencies)
            stack += [key for key in task.dependencies if users[key] == 1]
    recipes = {}
    for place, last in keys.items():
        if last not in graph or users[last] > 1:
            return None
        own, seen, stack = {}, Counter[Any](), [last]
        while stack:  # A task is the chunk's own once all of its users are.
            key = stack.pop()
            own[key] = graph[key]
            seen.update(needs := graph[key].dependencies)
            stack += [other for other in needs if other in graph and seen[other] == users[other]]
        recipes[place] = Recipe(last, own, [key for key in seen if key not in own])
    return recipes

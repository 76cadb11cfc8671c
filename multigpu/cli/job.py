"""A command's output: checked before the work, written by chunks, and taken up after a kill."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import multigpu as mg
from multigpu.backend.protocol import Array, DType
from multigpu.cli import members
from multigpu.cli.progress import Progress
from multigpu.cli.workers import describe
from multigpu.files import folder, formats, npy
from multigpu.files.blocks import UNWATCHED, Notes, Watch, write_blocks
from multigpu.files.chunking import in_threads, tiles, whole_of
from multigpu.files.manifest import Manifest
from multigpu.files.saving import as_dense, check_output, check_shape
from multigpu.files.zarr_reader import ZarrFile, description_of, manifest_of, metadata_of, open_node
from multigpu.files.zarr_writer import ZarrTarget, evenly_chunked
from multigpu.runtime.data.arrays import finished
from multigpu.runtime.data.regions import Region

Results = dict[str, Any]


def _identity(given: object) -> str:
    """Of a number, or of a file or folder. Any write changes a file's times, unlike its size.

    Two files may have the same times, which some disks keep in whole seconds.
    """
    if not isinstance(given, Path):
        return str(given)
    digest = hashlib.sha256(os.fsencode(os.path.realpath(given)))
    for file in sorted(given.rglob("*")) if metadata_of(given) else [given]:
        if file.is_file():
            status, name = file.stat(), file.relative_to(given).parts
            digest.update(
                ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
            )
    return digest.hexdigest()


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def _check_apart(given: Path, output: Path, *, resume: bool) -> None:
    """An output replaces a link, and not what that points to."""
    source, parent = (Path(os.path.realpath(path)) for path in (given, output.parent))
    target = parent / output.name
    if target in source.parents or source in target.parents:
        raise ValueError(f"of {given} and {output}, one is inside the other; choose another output")
    if resume and target in (source, Path(os.path.realpath(given.parent), given.name)):
        raise ValueError(
            f"{output} is also an input, so each run would go on from the last one's result; "
            "choose another output, or leave out --resume"
        )


class _Nowhere:
    """For chunks that are only inspected."""

    def write(self, region: Region, block: Array, notes: Notes) -> Notes:
        return notes

    def finished(self, region: Region) -> None:
        pass


class Job:
    """Make it before reading the `inputs`. Those and the `options` are names of arguments.

    With `names`, the output holds several arrays, which are called so.
    """

    def __init__(
        self,
        arguments: Namespace,
        inputs: Sequence[str],
        options: Sequence[str],
        names: Sequence[str] = (),
    ) -> None:
        self._arguments, self._inputs, self.members = arguments, inputs, names
        self.path: Path | None = arguments.output
        self._ending = self.path and check_output(
            self.path,
            members.ENDINGS if names else formats.DENSE,
            overwrite=arguments.overwrite or arguments.resume,
        )
        if arguments.resume and self._ending != formats.ZARR:
            raise ValueError("--resume needs an output whose name ends in .zarr")
        for name in inputs:
            if self.path and isinstance(given := getattr(arguments, name), Path):
                _check_apart(given, self.path, resume=arguments.resume)
        self._description: dict[str, object] = {
            "the command": arguments.command,
            "multigpu's version": mg.__version__,
            **self._identities(),
            **{_flag(name): getattr(arguments, name) for name in options},
        }
        self._where, self._started, self.chunks, self.resumed = "", 0.0, 1, 0
        self._overwrite: bool = arguments.overwrite
        self._to_repair: tuple[Manifest, Results] | None = None

    def _identities(self) -> dict[str, str]:
        given = {name: getattr(self._arguments, name) for name in self._inputs}
        return {f"the input {name.upper()}": _identity(value) for name, value in given.items()}

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self._ending:
            check_shape(shape, self._ending)

    def begin(self, cluster: mg.Cluster | None, *, streams: bool) -> Results | None:
        """The results of this very job, if it is resumed and has finished before."""
        self._description["the backend"] = cluster.backend if cluster else "cpu"
        self._where = describe(cluster) if cluster else "this process"
        self._started, self._streams = time.perf_counter(), streams
        if not (self.path and self._arguments.resume):
            return None
        if earlier := self._earlier_output(self.path):
            arrays = [self.path / name for name in self.members] or [self.path]
            if all(self._is_whole(array, earlier) for array in arrays):
                self.chunks = self.resumed = earlier["chunks"]
                return earlier["results"]
            warn(f"{self.path} does not pass its checks, so what is in doubt is computed again")
            self._overwrite = True
        if not streams:
            folder.check_writable(self.path, overwrite=self._overwrite)
            root = folder.draft_of(self.path)
            folder.earlier_run(root, None, overwrite=self._arguments.overwrite, resume=False)
        return None

    def _earlier_output(self, path: Path) -> dict[str, Any] | None:
        """Return the description of the output, if this very job wrote it."""
        if not metadata_of(path):
            return None
        try:
            record, node = path, open_node(path)
            if not hasattr(node, "shape"):  # In a group, each array has the description.
                record = next(filter(metadata_of, sorted(path.iterdir())), path)
            earlier = description_of(record, open_node(record))
        except mg.FormatError as error:
            if self._overwrite:
                return None
            raise mg.FormatError(f"{error}; pass --overwrite to replace it") from None
        if not (changed := folder.differences(earlier.get("job"), self._description)):
            return earlier
        if not self._overwrite:
            why = f"{changed} changed since" if "job" in earlier else "another program wrote it"
            raise FileExistsError(f"{path} exists, and {why}; pass --overwrite to replace it")
        return None

    def _is_whole(self, path: Path, earlier: dict[str, Any]) -> bool:
        """Read every chunk. If the manifest holds, a job that streams can repair the others."""
        try:
            if not (manifest := manifest_of(path, array := open_node(path))):
                return False
            if description_of(path, array).get("results") != earlier["results"]:
                return False  # It is a member of another run's output.
            self._to_repair = (manifest, earlier["results"]) if self._streams else None
            file = ZarrFile(path, array)
            if all(file.shape):
                in_threads(
                    lambda chunk: file.read(chunk).size, tiles(whole_of(file.shape), file.unit)
                )
        except mg.FormatError:
            return False
        return True

    def write(
        self, x: Array, summarize: Callable[[list[Notes]], Results], watch: Watch = UNWATCHED
    ) -> Results:
        """`summarize` makes the results from what `watch` notes of each chunk."""
        x, overwrite = as_dense(x, self._ending or ""), self._overwrite
        with Progress(self._arguments.command) as progress:
            watch = replace(watch, progress=progress.show)
            if self.path and self._ending == formats.ZARR:
                results = self._to_zarr(self.path, evenly_chunked(x), summarize, watch)
            elif self.path and self._ending == formats.NPY:
                with npy.writing(self.path, x, overwrite=overwrite) as file:
                    results = summarize(write_blocks(x, file, watch))
            else:
                x = finished(x)  # for the client, so it is small
                results = summarize(write_blocks(x, _Nowhere(), watch))
                if self.path:
                    mg.save(self.path, x, overwrite=overwrite)
        self.chunks, self.resumed = progress.total, progress.initial
        return results

    def write_members(self, arrays: Mapping[str, Array], results: Results) -> None:
        if self.path:
            facts = {"job": self._description, "results": results}
            members.write(self.path, arrays, overwrite=self._overwrite, **facts)

    def _to_zarr(
        self, path: Path, x: Array, summarize: Callable[[list[Notes]], Results], watch: Watch
    ) -> Results:
        job = self._description if self._streams else None
        earlier, results = self._to_repair or (None, None)
        with (
            folder.repairing(path)
            if earlier
            else folder.drafting(
                path, overwrite=self._overwrite, job=job, resume=self._arguments.resume
            )
        ) as draft:
            store = ZarrTarget(draft, x, earlier=earlier)
            notes = write_blocks(x, store, watch)
            results = results or summarize(notes)
            now = self._description | self._identities()
            if job and (changed := folder.differences(job, now)):
                raise ValueError(f"{changed} changed during the job; run it again with --overwrite")
            store.finish(notes, job=self._description, chunks=len(notes), results=results)
        return results

    def report(self, results: Results, did: str, *lines: str) -> None:
        """The results may have their own `seconds`."""
        results = {"seconds": time.perf_counter() - self._started, **results}
        if self._arguments.json:
            print(json.dumps({**results, "output": self.path and str(self.path)}))
            return
        if self.resumed == self.chunks:
            print(f"{did} in an earlier run")
        else:
            print(f"{did} in {results['seconds']:.3g} s, with {self._where}")
        if 0 < self.resumed < self.chunks:
            print(f"kept {self.resumed} of {self.chunks} chunks from an earlier run")
        for line in (*lines, *[f"wrote {self.path}"] * bool(self.path)):
            print(line)

    def extent(self, shape: tuple[int, ...], dtype: DType) -> Results:
        chunks = {"chunks": self.chunks, "chunks_resumed": self.resumed}
        return {"shape": list(map(int, shape)), "dtype": str(dtype), **chunks}


def warn(message: object) -> None:
    print(f"multigpu: warning: {message}", file=sys.stderr)

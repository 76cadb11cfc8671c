"""Writing a folder so that it appears whole or not at all, and so that a killed job can go on.

Until then it lies inside NAME.partial, in a folder that each run renames: workers that outlive
their job can then write nothing into the next one's.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from multigpu.errors import FormatError
from multigpu.files import output
from multigpu.files.zarr_reader import metadata_of

Job = Mapping[str, object]
"""All that decides the bytes of a result, as JSON holds it, under names for the user."""


class Draft(NamedTuple):
    store: Path
    """Becomes the output."""
    scratch: Path
    job: Job | None = None
    """The job that may be resumed, whose finished chunks get receipts in `scratch`."""


def draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Only a Zarr folder is ever replaced."""
    output.check_name_is_free(path, overwrite=overwrite)
    if path.is_dir() and not metadata_of(path) and any(path.iterdir()):
        raise FileExistsError(f"{path} is not a Zarr folder; remove it, or choose another name")


def differences(earlier: object, job: Job) -> str:
    known = earlier if isinstance(earlier, dict) else {}
    return " and ".join(name for name in {**job, **known} if job.get(name) != known.get(name))


@contextmanager
def drafting(
    path: Path, *, overwrite: bool, job: Job | None = None, resume: bool = False
) -> Iterator[Draft]:
    """The finished chunks of a `job` are kept if it fails. Without one, nothing is."""
    check_writable(path, overwrite=overwrite)
    root = draft_of(path.absolute())
    work, keep = root / f"run-{uuid.uuid4().hex}", True
    draft = Draft(work / "store", work / "scratch", job)
    with output.naming(path, work), _claimed(root):
        if earlier := earlier_run(root, job, overwrite=overwrite, resume=resume):
            earlier.rename(work)
        for stale in set(root.glob("run-*")) - {work}:
            shutil.rmtree(stale.rename(root / f"run-{uuid.uuid4().hex}"), ignore_errors=True)
        try:
            for folder in draft.store, draft.scratch:
                folder.mkdir(parents=True, exist_ok=True)
            if job and not earlier:
                with output.writing(work / "job.json", [".json"], overwrite=True) as file:
                    file.write(json.dumps(job).encode())
            yield draft
            _publish(draft, path, overwrite)
            keep = False
        finally:
            if not (keep := keep and bool(job) and any(draft.scratch.glob("done-*"))):
                with suppress(OSError):  # by another name, workers cannot fill it meanwhile
                    work.rename(root / f"run-{uuid.uuid4().hex}")
                for run in root.glob("run-*"):
                    shutil.rmtree(run, ignore_errors=True)


@contextmanager
def repairing(path: Path) -> Iterator[Draft]:
    """Give a finished output as a draft, so that its damaged chunks are replaced where they lie."""
    root = draft_of(path.absolute())
    scratch = root / f"run-repair-{uuid.uuid4().hex}"
    with output.naming(path, scratch), _claimed(root):
        try:
            scratch.mkdir()
            yield Draft(path.absolute(), scratch)
            output.sync_folder(path)
        finally:
            for run in root.glob("run-repair-*"):
                shutil.rmtree(run, ignore_errors=True)


@contextmanager
def _claimed(root: Path) -> Iterator[None]:
    """The lock ends with its process. Where a disk has no locks, the later run wins."""
    root.mkdir(exist_ok=True)
    if any(entry.name != "lock" and not entry.name.startswith("run-") for entry in root.iterdir()):
        raise FileExistsError(f"{root} is in the way; move it, or choose another name")
    lock = (root / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise FileExistsError(f"another job is writing {root}; wait for it, or stop it") from None
    except OSError:
        pass
    try:
        yield
    finally:
        lock.close()
        if not any(root.glob("run-*")):
            shutil.rmtree(root, ignore_errors=True)


def earlier_run(root: Path, job: Job | None, *, overwrite: bool, resume: bool) -> Path | None:
    """The one to continue, if any. An unfinished job is never discarded unasked."""
    for record in root.glob("run-*/job.json"):
        if job and resume:
            advice = "to start again, pass --overwrite instead of --resume"
            try:
                earlier = json.loads(record.read_bytes())
            except ValueError:
                raise FormatError(f"cannot resume {root}: job.json is damaged; {advice}") from None
            if changed := differences(earlier, job):
                raise ValueError(
                    f"cannot resume {root}: {changed} changed since it began; {advice}"
                )
            return record.parent
        if not overwrite:
            raise FileExistsError(
                f"{root} holds an unfinished job; continue it with --resume, or discard it with "
                "--overwrite (in Python, overwrite=True)"
            )
    return None


def _publish(draft: Draft, path: Path, overwrite: bool) -> None:
    for folder, _, _ in os.walk(draft.store):
        output.sync_folder(Path(folder))
    check_writable(path, overwrite=overwrite)
    if not os.path.lexists(path):
        draft.store.rename(path)
    else:
        replaced = path.rename(draft.scratch / f"replaced-{uuid.uuid4().hex}")
        try:
            draft.store.rename(path)
        except BaseException:
            if not os.path.lexists(path):
                replaced.rename(path)
            raise
    output.sync_folder(path.parent)

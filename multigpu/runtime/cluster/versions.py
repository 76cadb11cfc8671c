"""Whether the client, the scheduler and the workers run the same software."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from distributed import Client

from multigpu.runtime.execution.watchdog import Watchdog
from multigpu.runtime.monitoring.warning import warn

_MUST_MATCH, _SHOULD_MATCH = ("multigpu",), ("dask", "distributed", "numpy", "scipy")
_NAMED = 3


def listing(holders: Mapping[str, str]) -> str:
    """Group the holders by what they have, as in "1.0 on worker a, worker b; 1.1 on worker c"."""
    grouped = defaultdict(list)
    for who, what in holders.items():
        grouped[what].append(who)
    return "; ".join(
        f"{what} on {', '.join(who[:_NAMED])}"
        + f" and {len(who) - _NAMED} more" * (len(who) > _NAMED)
        for what, who in grouped.items()
    )


def check(client: Client, watchdog: Watchdog, addresses: list[str]) -> None:
    packages = _MUST_MATCH + _SHOULD_MATCH

    # A local function is pickled by value, so it also runs where multigpu is missing.
    def versions() -> dict[str, str]:
        from importlib import import_module
        from importlib.util import find_spec

        return {x: import_module(x).__version__ if find_spec(x) else "none" for x in packages}

    # Python is compared first, because a pickled function does not run under another version.
    known = watchdog.call(client.get_versions)
    hosts = {"the client": known["client"], "the scheduler": known["scheduler"]}
    hosts |= {f"worker {address}": own for address, own in known["workers"].items()}
    pythons = {who: own["packages"]["python"].split(".")[:2] for who, own in hosts.items()}
    _compare("Python", {who: ".".join(parts) for who, parts in pythons.items()}, must=True)

    found = watchdog.call(lambda: client.run(versions, workers=addresses), needs=addresses)
    workers = {f"worker {address}": own for address, own in found.items()}
    scheduler = watchdog.call(lambda: client.run_on_scheduler(versions))
    everyone = {"the client": versions(), "the scheduler": scheduler, **workers}
    for package in packages:
        must = package in _MUST_MATCH  # Dask itself compares the client's other packages.
        has = {who: own[package] for who, own in (everyone if must else workers).items()}
        _compare(package, has, must=must)


def _compare(package: str, has: Mapping[str, str], *, must: bool) -> None:
    if len(set(has.values())) > 1:
        message = f"the versions of {package} differ: {listing(has)}; install the same everywhere"
        if must:
            raise ValueError(message)
        warn(message)

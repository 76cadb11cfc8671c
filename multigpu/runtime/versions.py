"""Whether the client, the scheduler and the workers run the same software."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from multigpu.runtime.warning import warn

PACKAGES = ["multigpu", "scipy"]
"""To ask Dask about, beside its own list."""
_MUST_MATCH, _SHOULD_MATCH = ("multigpu", "python"), ("dask", "distributed", "numpy", "scipy")
_NAMED = 3


def listing(holders: Mapping[str, str]) -> str:
    """Such as "1.0 on worker a, worker b; 1.1 on worker c", from what each one has."""
    grouped = defaultdict(list)
    for who, what in holders.items():
        grouped[what].append(who)
    return "; ".join(
        f"{what} on {', '.join(who[:_NAMED])}"
        + f" and {len(who) - _NAMED} more" * (len(who) > _NAMED)
        for what, who in grouped.items()
    )


def check(found: Mapping[str, Any]) -> None:
    """Of what `Client.get_versions` gives."""
    workers = {f"worker {address}": own for address, own in found["workers"].items()}
    everyone = {"the client": found["client"], "the scheduler": found["scheduler"], **workers}
    for package in _MUST_MATCH + _SHOULD_MATCH:
        # Dask itself compares the client with the others, and only the workers compute.
        asked = everyone if package in _MUST_MATCH else workers
        has = {who: _version(own, package) for who, own in asked.items()}
        if len(set(has.values())) > 1:
            message = (
                f"the versions of {package} differ: {listing(has)}; install the same everywhere"
            )
            if package in _MUST_MATCH:
                raise ValueError(message)
            warn(message)


def _version(own: Mapping[str, Any], package: str) -> str:
    version = str(own["packages"].get(package) or "none")
    return ".".join(version.split(".")[:2]) if package == "python" else version

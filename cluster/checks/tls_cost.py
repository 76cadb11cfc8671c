"""What TLS costs: the same work on two local workers, with and without it, turn by turn."""

from __future__ import annotations

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from distributed import wait

import multigpu as mg

sys.path.append(str(Path(__file__).absolute().parents[1]))
import keyfile


def jobs(cluster: mg.Cluster, n: int) -> dict[str, Callable[[], float]]:
    """Each prepares its input, and returns the seconds that the work itself took."""
    client, rng = cluster.client, np.random.default_rng(0)
    first, second = (worker["address"] for worker in cluster.devices)
    a, b = mg.asarray(rng.random((n, n))), np.ones(n)

    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def task() -> float:
        return median(timed(lambda: client.submit(int, pure=False).result()) for _ in range(30))

    def transfer() -> float:
        wait(data := client.submit(rng.random, 2**25, workers=[first], pure=False))
        return timed(lambda: client.submit(len, data, workers=[second]).result())

    def solve() -> float:
        return timed(lambda: mg.to_numpy(mg.solve(a, b, block=n // 8)))

    return {"an empty task": task, "256 MiB between workers": transfer, f"solve, n = {n}": solve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("-n", type=int, default=4096)
    arguments = parser.parse_args()
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with keyfile.temporary(keyfile.generate()) as key:
        for protocol in ("tcp", "tls") * 3:
            options: dict[str, Any] = {}
            if protocol == "tls":
                options["security"] = keyfile.security(key)
            with mg.start(2, backend=arguments.backend, **options) as cluster:
                assert all(worker["address"].startswith(protocol) for worker in cluster.devices)
                for name, job in jobs(cluster, arguments.n).items():
                    job()
                    seconds[name][protocol] += [job() for _ in range(3)]
    print("| work | TCP, ms | TLS, ms | ratio |\n| --- | --- | --- | --- |")
    for name, runs in seconds.items():
        cells = [
            f"{median(s) * 1e3:.0f} ({min(s) * 1e3:.0f} to {max(s) * 1e3:.0f})"
            for s in runs.values()
        ]
        print(
            "|",
            name,
            "|",
            " | ".join(cells),
            f"| {median(runs['tls']) / median(runs['tcp']):.2f} |",
        )


if __name__ == "__main__":
    main()

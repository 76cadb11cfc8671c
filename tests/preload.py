"""What the process that forks CPU workers does once for all of them.

It leaves out `multigpu`, which each worker must import for itself, as a user's workers do.
"""

import gc
from importlib import import_module

import numba

for name in ("distributed", "dask.array", "scipy.linalg", "scipy.sparse.linalg", "zarr"):
    import_module(name)
# Workers import the modules of the tests whose functions they run.
for name in ("pytest", "hypothesis.strategies"):
    import_module(name)
numba.njit(lambda: 0)()  # Numba loads most of itself at the first call.
gc.freeze()

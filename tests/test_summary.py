import os
import subprocess
import sys
from pathlib import Path


def test_the_summary_counts_the_cases_that_lack_a_public_matrix(tmp_path):
    case = "tests/sparse/preconditioners/test_preconditioners.py::test_bcsstk03_needs_the_shift"
    cases = [f"{case}[{place}]" for place in ("numpy", "dask_numpy")]
    printed = subprocess.check_output(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *cases],
        cwd=Path(__file__).parents[1],
        # Inherited options could name this very test, which would then start itself without end.
        env={**os.environ, "MULTIGPU_MATRICES": str(tmp_path), "PYTEST_ADDOPTS": ""},
        text=True,
    )
    assert "a public matrix is absent: 2. They need bcsstk03.mtx." in printed
    assert "set MULTIGPU_MATRICES" in printed

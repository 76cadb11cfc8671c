import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
from IPython.core.ultratb import AutoFormattedTB

import multigpu as mg


@pytest.mark.parametrize(
    ("error", "also"),
    [
        (mg.NotPositiveDefiniteError(4096), np.linalg.LinAlgError),
        (mg.SingularMatrixError(3, (1, 2)), np.linalg.LinAlgError),
        (mg.ConvergenceError("stalled", [1.0]), np.linalg.LinAlgError),
        (mg.CancelledError("stopped"), Exception),
        (mg.OutOfMemoryError(2000, 1000), MemoryError),
        (mg.WorkerLostError("gone"), RuntimeError),
        (mg.FormatError("line 3"), ValueError),
    ],
)
def test_errors_survive_pickling(error, also):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, also)
    assert isinstance(copy, mg.MultiGPUError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_the_warning_is_scipys_kind():
    assert issubclass(mg.IllConditionedWarning, scipy.linalg.LinAlgWarning)


@pytest.fixture
def shell(monkeypatch):
    """IPython's formatter without its shell, which would change the interpreter's hooks."""
    shell = SimpleNamespace(InteractiveTB=AutoFormattedTB(mode="Context", theme_name="nocolor"))
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    return shell


@pytest.mark.parametrize(("entry", "message"), [(1.0, "is singular"), (np.nan, "holds nan")])
def test_ipython_shows_only_the_callers_frames(team, shell, entry, message):
    def solve():
        return mg.solve(mg.asarray(np.full((40, 40), entry)), np.ones(40), block=8)

    with pytest.raises(mg.MultiGPUError) as caught:
        solve()
    shown = "\n".join(caught.value._render_traceback_())
    assert [Path(name).name for name in re.findall(r"File (\S+\.py):", shown)] == [
        "test_errors.py"
    ] * 2
    assert message in shown.splitlines()[-1]
    shell.InteractiveTB.set_mode("Verbose")
    assert "watchdog.py" in "\n".join(caught.value._render_traceback_())

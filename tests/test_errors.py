import pickle

import numpy as np
import pytest
import scipy.linalg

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

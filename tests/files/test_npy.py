import numpy as np
import pytest

import multigpu as mg
from multigpu.files import formats, npy


def test_pickles_truncated_and_foreign_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "whole.npy", np.eye(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "whole.npy").read_bytes()[:-8])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "text.npy").write_text("1 2\n3 4\n")
    for name in ("objects.npy", "cut.npy", "empty.npy", "text.npy", "a.xlsx"):
        with pytest.raises(mg.FormatError, match=name):
            formats.read(tmp_path / name)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "x.npy"
    npy.write(path, np.ones(2), overwrite=False)
    with pytest.raises(FileExistsError):
        npy.write(path, np.zeros(2), overwrite=False)
    with pytest.raises(ValueError, match="allow_pickle"):
        npy.write(path, np.array([{}]), overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert np.load(path).tolist() == [1, 1]

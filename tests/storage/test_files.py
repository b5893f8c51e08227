"""Keeping a task's files open."""

import psutil
import pytest

from ckptlab import CkptlabError
from ckptlab.storage.files import MOST_KEPT_OPEN, File, files_kept_open


def listed(path, content):
    path.write_bytes(content)
    return File.local(str(path), path.stat())


def test_a_file_that_changes_while_it_is_kept_open_fails_the_block(tmp_path):
    file = listed(tmp_path / "rank", b"old")
    with pytest.raises(CkptlabError, match=r"rank.*changed"), files_kept_open():
        assert file.head(3) == b"old"
        (tmp_path / "rank").write_bytes(b"newer")
        file.head(3)


def test_few_of_many_files_are_kept_open_and_none_afterwards(tmp_path):
    files = [listed(tmp_path / str(number), b"%03d" % number) for number in range(100)]
    with files_kept_open():
        assert [int(file.head(3)) for file in files * 2] == [*range(100)] * 2
        assert sum(one.path.startswith(str(tmp_path)) for one in psutil.Process().open_files()) == MOST_KEPT_OPEN
    assert not any(one.path.startswith(str(tmp_path)) for one in psutil.Process().open_files())

"""Files that are cut short, and places that only look like folders, do not pass for saved."""

import os
from pathlib import Path

import pytest

from casckpt import Remote, Run, Store
from casckpt._base.errors import UsageError
from tests.helpers.commands import failure, invoke
from tests.watch.watching import (
    quickly,  # noqa: F401  # An autouse fixture.
    write_last,
)

pytestmark = pytest.mark.usefixtures("without_syncing")


def test_a_place_for_ssh_or_rclone_is_no_folder():
    Store("ckpt").save(write_last(1))
    for place in ("me@host:ckpt", "r2:bucket", "host:/data/ckpt", "drive:", "minio:9000/bucket"):
        with pytest.raises(UsageError, match=f"write './{place}'"):
            Run("ckpt", remotes=[place])
        assert "rclone" in failure("push", "ckpt", place, code=2)
    assert sorted(os.listdir()) == ["ckpt", "out", "remote"]
    for place in ("./r2:bucket", "C:/ckpt", "C:\\ckpt", "run-2025-01-31T10:30:00", "runs/a:b"):
        assert Remote(place).url == place


def test_saving_a_file_that_is_cut_short_fails_and_so_does_restoring_it():
    invoke("save", "ckpt", write_last(1))
    os.truncate(write_last(2), 1000)
    assert "cut short" in failure("save", "ckpt", "out/ckpt.pt", "--step", 2, code=5)
    assert "cut short" in failure("restore", "ckpt", "latest", "back", code=1)
    assert not os.path.exists("back")
    invoke("save", "ckpt", write_last(2))
    invoke("restore", "ckpt", "latest", "back")


def test_a_counter_of_one_byte_is_not_cut_short():
    Path("out/counter.ckpt").write_text("5")
    invoke("save", "ckpt", "out", "--step", 5)
    assert not Store("ckpt").info().suspect

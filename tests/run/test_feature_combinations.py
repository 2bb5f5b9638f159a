"""Features that are each safe alone, used together."""

import errno
import os
import shutil

import pytest

from casckpt import CasckptError, CasckptWarning, DamagedError, Keep, Remote, Run, Store
from tests.helpers.runs import flat, resumed, save_steps, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

ROUNDED = {"optimizer": "bf16"}


def test_a_rounded_copy_never_passes_for_a_damaged_exact_one(tmp_path):
    remotes = [Remote(tmp_path / "lossy", precision=ROUNDED)]
    save_steps(tmp_path / "local", [1], remotes=remotes)
    shutil.rmtree(tmp_path / "local" / "packs")
    with Run(tmp_path / "local", remotes=remotes) as run:
        with pytest.raises(DamagedError):
            run.load(1)
        with pytest.warns(CasckptWarning, match="ROUNDED COPY"):
            assert run.resume(state_at(0)) == 1


def test_a_pulled_rounded_copy_does_not_replace_an_exact_step_elsewhere(tmp_path):
    lossy, exact = Remote(tmp_path / "lossy", precision=ROUNDED), Remote(tmp_path / "exact", keep=Keep(last=1))
    save_steps(tmp_path / "first", [1], remotes=[lossy, exact])
    save_steps(tmp_path / "first", [2], remotes=[lossy])
    with Run(tmp_path / "second", remotes=[lossy, exact]) as run:
        assert run.resume(state_at(0)) == 2
    assert flat(Store(exact.url).load()) == flat(state_at(1))


def test_a_mistyped_metric_removes_nothing(tmp_path):
    save_steps(tmp_path, [1, 2, 3], losses=[1, 2, 3])
    with pytest.raises(CasckptError, match="its metrics: 'loss'"):
        Store(tmp_path).gc(Keep(best="los"))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_damaged_attached_file_does_not_block_a_cold_resume(tmp_path):
    vocabulary = os.urandom(5000)
    (tmp_path / "vocabulary").write_bytes(vocabulary)
    with Run(tmp_path / "first", remotes=[tmp_path / "remote"]) as run:
        run.save(1, state_at(1), files={"vocabulary": tmp_path / "vocabulary"})
    (pack,) = (tmp_path / "remote").glob("packs/*/*")
    pack.write_bytes(pack.read_bytes().replace(vocabulary[:16], bytes(16)))
    with pytest.warns(CasckptWarning, match="vocabulary"):
        assert resumed(tmp_path / "second", remotes=[tmp_path / "remote"]) == 1


def test_a_failed_close_is_not_forgotten(tmp_path):
    run = Run(tmp_path / "local", remotes=[tmp_path / "remote"])
    (tmp_path / "remote").rename(tmp_path / "gone")
    with pytest.warns(CasckptWarning), pytest.raises(CasckptError, match="not pushed"):
        run.save(1, state_at(1))
        run.close()
    with pytest.raises(CasckptError, match="casckpt push"):
        run.wait()
    with pytest.warns(CasckptWarning, match="casckpt push"):
        run.close()


@pytest.mark.filterwarnings("ignore:a push failed")
def test_wait_pushes_a_step_that_could_not_be_queued(tmp_path, monkeypatch):
    local, real_listdir = tmp_path / "local", os.listdir

    def listdir(path):
        if str(path).startswith(str(local)) and "steps" in str(path) and (local / "steps/main/header").exists():
            raise OSError(errno.EIO, "Input/output error")
        return real_listdir(path)

    with Run(local, remotes=[tmp_path / "remote"], background=False) as run:
        with monkeypatch.context() as patch, pytest.warns(CasckptWarning, match="queued"):
            patch.setattr(os, "listdir", listdir)
            run.save(1, state_at(1))
        run.wait()
        assert steps_in(tmp_path / "remote") == [1]


def test_resuming_into_an_empty_dict_does_not_let_a_save_drop_everything(tmp_path):
    save_steps(tmp_path, [1])
    with Run(tmp_path) as run, pytest.raises(CasckptError, match="would drop"):
        run.save(run.resume({}) + 1, {})


def test_attached_folders_leave_out_a_remote_inside_them(tmp_path):
    (tmp_path / "train.py").write_text("pass")
    with Run(tmp_path / "local", remotes=[tmp_path / "remote"]) as run:
        for step in (1, 2):
            run.save(step, state_at(step), files={"code": tmp_path})
            run.wait()
    assert [file.path for file in Store(tmp_path / "local").show().files] == ["code/train.py"]

"""What `casckpt run` and `restore` must not do to a folder: lose a file, make one up, or lead out of it."""

import os
import shutil
from pathlib import Path

import pytest

from casckpt import CasckptError, Store
from casckpt._watch.folder_run import FolderRun
from tests.helpers.commands import failure, invoke
from tests.helpers.runs import steps_in
from tests.watch.watching import needs_posix, once, quickly, state_of, watching, write_file, write_last  # noqa: F401

pytestmark = [
    needs_posix,
    pytest.mark.usefixtures("without_syncing"),
]


def run(disk, *options, script="true", code=0):
    return invoke("run", f"{disk}/out", f"{disk}/ckpt", *options, "--", "sh", "-c", script, code=code).stderr


@pytest.fixture
def change_homes(tmp_path, monkeypatch):
    def change():
        shutil.rmtree(tmp_path / "home", ignore_errors=True)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    return change


@pytest.fixture
def half_caught_up(monkeypatch, request):
    """Step 1 is pushed, unless it is missed too. Of the three that were then missed, only the first is stored."""

    def failing(self, label, *more):
        if label.step > 2:
            raise CasckptError("the disk has gone")
        return store(self, label, *more)

    for step in (1, 2, 3, 4):
        write_file(f"step_{step}.pt", step)
        Path("out/latest").write_text(f"step_{step}.pt")
        if step == 1 and not hasattr(request, "param"):
            once("--remote", "remote")
    store = FolderRun.store
    with monkeypatch.context() as patch:
        patch.setattr(FolderRun, "store", failing)
        once("--remote", "remote", code=1)
    assert steps_in("ckpt") == [1, 2]


@pytest.mark.usefixtures("half_caught_up")
def test_no_remote_ends_on_a_made_up_image():
    assert steps_in("remote") == [1]
    with watching(remote="remote"):
        pass
    assert steps_in("remote") == [1]
    run(".", "--remote", "remote")
    assert steps_in("remote") == [1, 2, 3, 4]


@pytest.mark.parametrize("half_caught_up", ["all missed"], indirect=True)
def test_a_first_catch_up_that_fails_ends_with_nothing_pushed(half_caught_up):
    assert not list(Path("remote").glob("steps/*/*"))


@pytest.mark.usefixtures("half_caught_up")
def test_no_trainer_gets_a_made_up_image_unless_it_is_asked_for():
    shutil.copytree("ckpt", "new/ckpt")
    assert "OLDER STEP 1" in run("new") and sorted(os.listdir("new/out")) == ["latest", "step_1.pt"]
    invoke("rewind", "new/ckpt", 2)
    run("new")
    assert os.path.exists("new/out/step_2.pt")


def test_a_file_that_another_disk_has_dropped_outlives_the_steps_that_had_it():
    options = ("--remote", "remote", "--keep-last", 1)
    write_last(1)
    Path("out/labels.csv").write_text("a week of work")
    run(".", *options)
    write_file("../next.pt", 2, iter_num=2)
    run("other", *options, "--exclude", "*.csv", script="cp next.pt other/out/ckpt.pt")
    run(".", *options)
    invoke("restore", "ckpt", "main-replaced:1", "back")
    assert os.listdir("back") == ["labels.csv"]


def test_what_is_excluded_is_not_put_back_either():
    write_last(1)
    write_file("data/tokens.pt", 0)
    run(".", "--remote", "remote")
    os.makedirs("new/out/data")
    Path("new/out/data/tokens.pt").write_text("downloaded again")
    run("new", "--remote", "remote", "--exclude", "data")
    assert Path("new/out/data/tokens.pt").read_text() == "downloaded again" and os.path.exists("new/out/ckpt.pt")


@pytest.mark.parametrize(
    "names",
    [
        [f"data/train_{number:06}.npy" for number in range(100, 104)],
        [f"pretrained/resnet{depth}.pth" for depth in (18, 34, 50, 101)],
        [f"batch_{size}/checkpoint-500/model.pt" for size in (128, 256, 512, 1024)],
    ],
    ids=["shards", "downloads", "experiments"],
)
def test_numbers_and_pauses_alone_delete_nothing(names):
    with watching(deletes=True) as look:
        for seed, name in enumerate(names):
            write_file(name, seed)
            look.wait(100)
    assert all(Path("out", name).exists() for name in names)


@pytest.mark.parametrize("name", ["checkpoint_{}.pt", "G_{}000.pth", "00{}00/policy/model.pt"])
def test_checkpoints_that_do_not_state_their_step_are_still_deleted(name):
    with watching(deletes=True) as look:
        for number in (1, 2, 3, 4):
            write_file(name.format(number), number)
            look.wait(100)
    assert sorted(os.listdir("out")) == [name.format(number).partition("/")[0] for number in (3, 4)]


def test_a_secret_in_a_binary_log_is_left_out_and_one_in_a_checkpoint_is_an_error(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789abcdef" * 2)
    Path("out/events.out.tfevents.1").write_bytes(b"\0\1key" + key.encode())
    write_last(1, "checkpoint.tar")
    assert "holds a secret" in run(".")
    assert [file.path for file in Store("ckpt").show().files] == ["checkpoint.tar"]
    write_file("../next", 2, iter_num=2, token="hf_" + "a1" * 17)
    assert "is not stored" in run(".", script="cp next out/checkpoint.tar", code=1)


@pytest.fixture
def linked(change_homes):
    """A run with a link to a data set, and one to its last checkpoint by the absolute path."""
    os.mkdir("data")
    write_last(1)
    os.symlink(os.path.abspath("data"), "out/data")
    os.symlink(os.path.abspath("out/ckpt.pt"), "out/last")
    run(".", "--remote", "remote")
    return state_of("out")


def test_your_own_links_come_back_by_your_home_your_store_or_your_remote(linked, change_homes):
    invoke("restore", "remote", "latest", "by_home")
    change_homes()
    invoke("restore", "ckpt", "latest", "by_store")
    shutil.rmtree("out")
    run(".")
    change_homes()
    run("new", "--remote", "remote")
    assert linked == state_of("by_home") == state_of("by_store") == state_of("out") == state_of("new/out")


@pytest.mark.usefixtures("linked")
def test_a_strangers_links_lead_no_trainer_out_of_its_folder(change_homes):
    change_homes()
    shutil.copytree("ckpt", "new/ckpt")
    assert "'data' is left out" in invoke("restore", "new/ckpt", "latest", "back").stderr
    assert os.listdir("back") == ["ckpt.pt"]
    assert "ln -s" in failure("run", "new/out", "new/ckpt", "--remote", "mine", "--", "touch", "started", code=2)
    assert not os.path.exists("started") and not os.path.exists("new/out")
    os.mkdir("new/out")
    os.symlink(os.path.abspath("data"), "new/out/data")
    run("new", "--exclude", "last")
    assert sorted(os.listdir("new/out")) == ["ckpt.pt", "data"]

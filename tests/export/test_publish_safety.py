"""What `Publish` may replace: its own run's earlier steps, in files that it wrote."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from casckpt import CasckptError, Keep, Publish, Remote, Run, Store
from casckpt._backends.urls import open_backend
from casckpt._base import system
from tests.export.test_publish import in_a_folder_of_its_own, note, published, train  # noqa: F401
from tests.helpers.mishaps import around
from tests.helpers.runs import heard, save_steps, state_at, steps_in
from tests.remotes.places import on

pytestmark = pytest.mark.usefixtures("without_syncing")

NOT_OURS = "does not descend from.*overwrite=True"


def put(url, name, data):
    """As the user would."""
    if folder := open_backend(url).folder:
        Path(folder).mkdir(exist_ok=True)
        Path(folder, name).write_bytes(data)
    else:
        Path("upload").write_bytes(data)
        open_backend(url).create()
        open_backend(url).upload_file(name, "upload")


def lose_the_disk():
    shutil.rmtree("ckpt")


def test_a_start_on_an_empty_disk_replaces_nothing_unasked(hub):
    url = hub.new_url("models")
    train([10_000], Publish(url))
    lose_the_disk()
    with Run("ckpt", remotes=Publish(url)) as run:
        run._checkpointer.uploaders[0].probe.result()  # However slowly the Hub answers.
        with pytest.raises(ValueError, match=f"step 10000 of run 'main', which this run {NOT_OURS}"):
            run.resume(state_at(0))
    assert published(url) == 10_000 and len(hub[url].lfs) == 1
    train([10], Publish(url, overwrite=True))
    train([11], Publish(url))
    assert published(url) == 11


@pytest.mark.parametrize(("name", "resumes"), [("main", False), ("other", False), ("other", True)])
def test_an_unrelated_run_hears_at_its_first_save_and_keeps_that_step(name, resumes):
    train([5], Publish("model"))
    with heard(), Run("elsewhere", name, remotes=Publish("model", every=100)) as run:
        assert not resumes or run.resume(state_at(0)) == 0
        with pytest.raises(ValueError, match=f"step 7 is saved locally.*{NOT_OURS}"):
            run.save(7, state_at(7))
        with pytest.raises(ValueError, match=NOT_OURS):
            run.close()
    with Run("elsewhere", name, remotes=Publish("model")) as run, pytest.raises(ValueError, match=NOT_OURS):
        run.resume(state_at(0))
    assert published() == 5


def test_a_place_that_is_not_required_only_warns():
    train([5], Publish("model"))
    lose_the_disk()
    with heard() as said:
        assert train([6, 7], Publish("model", required=False)) == [5, 5]
    assert "does not descend from" in said()


def test_a_fork_replaces_only_a_step_that_leads_to_it():
    train([1, 2], Publish("model"))
    with Run("ckpt", "early", remotes=Publish("model")) as run, pytest.raises(ValueError, match=NOT_OURS):
        run.resume(state_at(0), "main:1")
    with Run("ckpt", "late", remotes=Publish("model", every=100)) as run:
        assert (run.resume(state_at(0)) or run.resume(state_at(0), "main:2")) == 2
        run.save(3, state_at(3))
        run.wait()
        assert (note()["run"], published()) == ("late", 3)


@pytest.mark.parametrize("pushed", [[], [1, 2]])
def test_after_a_kill_the_published_step_stays_until_training_is_there_again(pushed):
    train(pushed, "remote", Publish("model"))
    shutil.copytree("remote", "as pushed")
    with Run("ckpt", remotes=[Remote("remote", every=100), Publish("model")]) as run:
        run.resume(state_at(0))
        run.save(5, state_at(5))
        run.wait()
    shutil.rmtree("remote")
    os.rename("as pushed", "remote")
    with heard():
        for steps, seen in [([3], [5]), ([4, 5, 6], [5, 5, 6])]:
            lose_the_disk()
            assert train(steps, "remote", Publish("model")) == seen


def test_a_rewound_run_has_to_get_as_far_again_or_ask():
    train([1, 2, 5], Publish("model"))
    with heard():
        run = Run("ckpt", remotes=Publish("model"))
        run.resume(state_at(0), 2)
        run.save(3, state_at(3))
        with pytest.raises(ValueError, match=r"ended at step 3.*abandoned step 5.*overwrite=True"):
            run.close()
        assert published() == 5
        shutil.copytree("model", "copy")
        train([], Publish("copy", overwrite=True))
        assert published("copy") == 3
        assert train([4, 6], Publish("model", tags="v*"), tags={4: "v1"}) == [5, 4]


def test_tags_take_globs():
    assert train([1, 2, 3, 4], Publish("model", tags="v*"), tags={1: "x", 2: "v1", 4: "v2"}) == [None, 2, 2, 4]


def test_the_best_step_stays_published_also_after_a_start_on_an_empty_disk():
    for losses, best in [({1: 0.5, 2: 0.2, 3: 0.4}, 2), ({4: 0.3}, 2), ({5: 0.1, 6: 0.9}, 5)]:
        with Run("ckpt", keep=Keep(last=1, best="loss"), remotes=["remote", Publish("model", tags="best")]) as run:
            run.resume(state_at(0))
            for step, loss in losses.items():
                run.save(step, state_at(step), metrics={"loss": loss})
                run.wait()
        assert published() == best
        lose_the_disk()
    with pytest.raises(ValueError, match="has no best step"):
        train([1], Publish("other", tags="best"))


def test_a_last_push_that_nears_the_time_limit_does_not_hide_that_nothing_was_published(clock):
    def slow_put(folder, name, perform):
        if folder.name == "remote" and name.startswith("packs/"):
            clock.advance(240)
        perform()

    run = Run("ckpt", time_limit="10m", remotes=[Remote("remote", every=9), Publish("model", tags="best")])
    with around("put", slow_put), pytest.raises(ValueError, match="has no best step"), run:
        run.save(1, state_at(1))


def test_weights_that_the_user_put_in_its_place_stay(remote_url):
    mine = save({"w": np.ones(3)})
    with heard(), Run("ckpt", remotes=Publish(remote_url, overwrite=True)) as run:
        run.save(1, state_at(1))
        run.wait()
        put(remote_url, "model.safetensors", mine)
        for step in (2, 3):  # Training goes on.
            run.save(step, state_at(step))
        with pytest.raises(ValueError, match=r"model\.safetensors that casckpt did not publish"):
            run.close()
    assert open_backend(remote_url).get("model.safetensors") == mine and steps_in("ckpt") == [1, 2, 3]


@on("folder", "s3", "hub_repo")
def test_a_config_of_the_users_is_not_overwritten(remote_url):
    def publish(step, config):
        Path("config.json").write_bytes(config)
        with heard(), Run("ckpt", remotes=Publish(remote_url)) as run:
            run.save(step, state_at(step), files={"config.json": "config.json"})

    put(remote_url, "config.json", b'{"a": 1}')
    publish(1, b'{"a": 1}')
    with pytest.raises(ValueError, match=r"config\.json that casckpt did not publish"):
        publish(2, b'{"a": 2}')
    assert open_backend(remote_url).get("config.json") == b'{"a": 1}' and published(remote_url) == 1


def test_its_own_weights_are_known_without_downloading_them(remote_url, monkeypatch):
    if remote_url.startswith("sftp:"):
        pytest.skip("SFTP has no mark of a file's contents")
    train([1], Publish(remote_url))
    kind, sizes = type(open_backend(remote_url)), []
    read_file = kind.read_file
    monkeypatch.setattr(kind, "read_file", lambda *arguments: sizes.append(arguments[-1]) or read_file(*arguments))
    train([2], Publish(remote_url))
    assert published(remote_url) == 2
    assert set(sizes) <= {1}  # One byte shows that a file is there.


def test_a_note_of_the_first_release_is_taken_over_and_nothing_is_purged_on_its_word(hub):
    url = hub.new_url("models")
    train([1], Publish(url))
    old = {key: note(url)[key] for key in ("run", "step", "ref", "metrics", "only", "dtype", "files")}
    put(url, "casckpt.json", json.dumps(old).encode())
    put(url, "model.safetensors", mine := save({"w": np.ones(3)}))
    with heard(), pytest.raises(ValueError, match=NOT_OURS), Run("elsewhere", remotes=Publish(url)) as run:
        run.save(9, state_at(9))
    train([2, 3], Publish(url))
    assert published(url) == 3 and mine in hub[url].lfs.values()


@pytest.mark.parametrize("left", [b"", b'{"run": "ma', bytes(100)])
def test_a_torn_note_stops_only_a_run_that_starts_afresh(left):
    train([1], Publish("model"))
    Path("model/casckpt.json").write_bytes(left)
    with heard(), pytest.raises(ValueError, match="did not publish"), Run("new", remotes=Publish("model")) as run:
        run.save(9, state_at(9))
    assert train([2, 3], Publish("model")) == [2, 3]


def test_each_file_is_durable_before_it_has_its_name_and_a_cut_anywhere_is_mended(monkeypatch):
    synced, replace = set(), system.replace_file
    renames_left = [-1]

    def replace_until_the_cut(source, target):
        if Path(target).parent.name == "model":
            assert os.stat(source).st_ino in synced
            if renames_left[0] == 0:
                raise CasckptError("the power is cut")
            renames_left[0] -= 1
        replace(source, target)
        synced.discard(os.stat(target).st_ino)

    monkeypatch.setattr(system, "sync_file", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(system, "replace_file", replace_until_the_cut)
    train([1], Publish("model"))
    for renames in range(3):
        renames_left[0], step = renames, 10 * (renames + 1)
        with heard(), pytest.raises(CasckptError, match="power is cut"):
            train([step], Publish("model"))
        renames_left[0] = -1
        save_steps("ckpt", [step + 1])  # So that the step which was cut is never published again.
        train([], Publish("model"))
        assert published() == step + 1


@on("folder", "s3", "hub_repo")
def test_values_past_the_range_replace_nothing(remote_url):
    with heard(), Run("ckpt", remotes=Publish(remote_url, dtype="fp16")) as run:
        run.save(1, {"model": {"a": np.ones(99, "f4"), "z": np.ones(99, "f4")}})
        run.wait()
        weights = open_backend(remote_url).get("model.safetensors")
        run.save(2, {"model": {"a": np.zeros(99, "f4"), "z": np.full(99, 1e5, "f4")}})
        with pytest.raises(ValueError, match=r"'z' holds 1e\+05, which is past the range of float16"):
            run.close()
    assert note(remote_url)["step"] == 1 and open_backend(remote_url).get("model.safetensors") == weights

    place = f"{remote_url}/exported"
    options = {"only": "model", "dtype": "fp16", "max_shard_size": 200, "overwrite": True}
    files = Store("ckpt").export(1, place, **options).files
    before = [open_backend(place).get(name) for name in files]
    with pytest.raises(ValueError, match="past the range"):
        Store("ckpt").export(2, place, **options)
    assert len(files) == 3 and [open_backend(place).get(name) for name in files] == before

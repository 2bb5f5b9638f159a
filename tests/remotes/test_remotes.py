"""A run and its remote, on each backend."""

import os
import shutil

import pytest

from casckpt import CasckptError, CasckptWarning, Keep, NotFoundError, Remote, Run, Store
from casckpt._backends.urls import open_backend
from tests.helpers.runs import (
    chunks_stored_twice,
    files_in,
    flat,
    flip_a_bit,
    heard,
    index_of,
    noise,
    packed_size,
    resumed,
    save_steps,
    state_at,
    steps_in,
)
from tests.helpers.scripts import output_of
from tests.remotes.places import on
from tests.run.jobs import train_with_numpy

pytestmark = [pytest.mark.filterwarnings("error::casckpt.CasckptWarning"), pytest.mark.usefixtures("without_syncing")]

# It ends without `close`, straight after its last save.
SECOND_JOB = """
    import sys, casckpt
    from tests.run.jobs import train_with_numpy
    run = casckpt.Run(sys.argv[1], remotes=[sys.argv[2]])
    train_with_numpy(run, until=3)
"""


def test_three_jobs_on_empty_disks_end_like_one_and_send_no_chunk_twice(tmp_path, remote_url):
    with Run(tmp_path / "first", remotes=[remote_url]) as run:
        train_with_numpy(run, until=1)
    output_of(SECOND_JOB, tmp_path / "second", remote_url)
    assert steps_in(remote_url) == [1, 2, 3]
    with Run(tmp_path / "third", remotes=[remote_url]) as run, Run(tmp_path / "unbroken") as unbroken:
        assert train_with_numpy(run, until=4) == train_with_numpy(unbroken, until=4)
    assert steps_in(remote_url)[-1] == 4
    assert chunks_stored_twice(remote_url) == []


@pytest.mark.parametrize("served", ["s3", "hub_repo"], indirect=True)
def test_a_cold_resume_downloads_one_step_and_only_downloads_its_tensors(tmp_path, served):
    url, server = served
    save_steps(tmp_path / "a", [1, 2, 3], size=100_000, remotes=[url])
    one_step, state = packed_size(url) / 3, state_at(0, 100_000)
    for disk, read, share in [
        ("b", lambda run: run.load(only="model"), 0.5),
        ("c", lambda run: run.resume(state, only="model"), 0.5),
        ("d", lambda run: run.resume(state), 1),
    ]:
        server.reset_counts()
        with Run(tmp_path / disk, remotes=[url]) as run:
            read(run)
        assert 0.95 * share * one_step < server.bytes_down < 1.1 * share * one_step + 30_000
    assert flat(state) == flat(state_at(3, 100_000))


def test_requests_do_not_grow_with_the_history(tmp_path, s3_proxy):
    def requests(length):
        url, folder = s3_proxy.new_url(), tmp_path / str(length)
        save_steps(folder / "a", range(1, length + 1), size=300)
        source, target = open_backend(folder / "a"), open_backend(url)
        for name in [name for prefix in ("format/", "packs/", "steps/", "summary/") for name in source.list(prefix)]:
            target.put(name, [source.get(name)])
        s3_proxy.reset_counts()
        with Run(folder / "b", keep=Keep(every=1, best="loss"), remotes=[url]) as run:
            assert run.resume(state_at(0, 300)) == length
            run.wait()
            resuming = s3_proxy.count()
            run.save(length + 1, state_at(length + 1, 300), metrics={"loss": 1})
        return resuming, s3_proxy.count() - resuming

    short, long = requests(10), requests(80)
    assert long[0] <= 2 * short[0]
    assert long[1] <= 2 * short[1]


def test_files_that_are_not_ours_are_left_alone(tmp_path, remote_url):
    backend, names = open_backend(remote_url), ["readme.md", "packs/0/mine.bin", "steps/main/notes.txt", "writers/list"]
    for name in names:
        backend.put(name, [name.encode()])
    save_steps(tmp_path / "a", [1, 2], keep=Keep(last=1), remotes=[remote_url])
    Store(remote_url).gc()
    Store(remote_url).rm(2)
    assert [backend.get(name) for name in names] == [name.encode() for name in names]
    assert not index_of(remote_url).packs


@on("folder", "gs")
def test_verify_repairs_a_store_from_its_remote(tmp_path, remote_url):
    store = tmp_path / "store"
    save_steps(store, [1, 2, 3], remotes=[remote_url])
    packs, manifests = (
        sorted((store / part).rglob("*.bin"), key=lambda path: path.name) for part in ("packs", "steps")
    )
    flip_a_bit(packs[0])
    packs[1].unlink()
    flip_a_bit(manifests[2])
    result = Store(store).verify(repair_from=remote_url)
    assert (result.damaged, [damage.step for damage in result.repaired]) == ((), [1, 2, 3])
    assert [resumed(store, step) for step in (1, 2, 3)] == [1, 2, 3]


@on("folder", "s3", "hub_repo")
def test_a_repeated_push_or_pull_sends_nothing_and_ls_names_the_remote(tmp_path, remote_url):
    save_steps(tmp_path / "a", [1, 2])
    first, second = Store(tmp_path / "a"), Store(tmp_path / "b")
    first.push(remote_url, 2)
    assert [info.remotes for info in first.ls()] == [(), (remote_url,)]
    for copy, expected in [(first.push, [1]), (second.pull, [1, 2])]:
        assert [info.step for info in copy(remote_url).steps] == expected
        assert copy(remote_url).sent_size == 0
    assert resumed(tmp_path / "b") == 2


@on("folder", "hub_bucket")
def test_a_remote_takes_its_own_subset_and_precision(tmp_path, remote_url):
    remote = Remote(remote_url, only="model", precision={"model": "bf16"}, keep=Keep(last=1))
    save_steps(tmp_path / "a", [1, 2], size=100_000, remotes=[remote])
    (info,) = Store(remote_url).ls()
    assert (info.step, info.only, info.precision) == (2, ("model",), {"model": "bfloat16"})
    assert packed_size(remote_url) < 150_000
    exact, rounded = state_at(2, 100_000), Store(remote_url).load(only="model")
    assert flat(rounded) == flat({"model": {"w": exact["model"]["w"].astype("bfloat16").astype("float32")}})
    assert flat(Store(tmp_path / "a").load()) == flat(exact)


class TestPartialCopies:
    @on("folder")
    def test_never_stand_in_for_a_whole_checkpoint(self, tmp_path, remote_url):
        remotes = [Remote(remote_url, only="model")]
        save_steps(tmp_path / "a", [1], remotes=remotes)
        with Run(tmp_path / "b", remotes=remotes) as run:
            for attempt in (run.load, lambda: run.resume({"model": {}}), lambda: run.load(only="optimizer")):
                with pytest.raises(NotFoundError, match="partial copy"):
                    attempt()
            assert flat(run.load(only="model.w")["model"]) == flat(state_at(1)["model"])

    def test_give_way_to_an_older_whole_step(self, tmp_path):
        whole, partial = tmp_path / "whole", Remote(tmp_path / "partial", only="model")
        save_steps(tmp_path / "a", [1], remotes=[whole, partial])
        save_steps(tmp_path / "a", [2], remotes=[partial])
        with pytest.warns(CasckptWarning, match="only a partial copy of step 2"):
            assert resumed(tmp_path / "b", remotes=[partial, whole]) == 1

    def test_do_not_rotate_a_whole_step_away(self, tmp_path, folder_url):
        save_steps(tmp_path / "a", [1], keep=Keep(last=1), remotes=[folder_url])
        save_steps(tmp_path / "a", [2, 3], keep=Keep(last=1), remotes=[Remote(folder_url, only="model")])
        assert steps_in(folder_url) == [1, 3]
        assert flat(Store(folder_url).load(1)) == flat(state_at(1))

    def test_are_completed_once_the_remote_takes_everything(self, tmp_path, folder_url):
        save_steps(tmp_path / "a", [1], remotes=[Remote(folder_url, only="model")])
        save_steps(tmp_path / "a", [], remotes=[folder_url])
        assert resumed(tmp_path / "b", remotes=[folder_url]) == 1

    def test_a_path_that_matches_nothing_is_an_error_at_the_first_save(self, tmp_path, folder_url):
        with heard(), pytest.raises(CasckptError, match=r"'modle' matches nothing"):
            save_steps(tmp_path / "a", [1], remotes=[Remote(folder_url, only="modle")])


def test_an_exact_copy_is_preferred_to_a_rounded_one(tmp_path):
    remotes = [Remote(tmp_path / "rounded", precision={"optimizer": "bf16"}), tmp_path / "exact"]
    save_steps(tmp_path / "a", [1], remotes=remotes)
    assert resumed(tmp_path / "b", remotes=remotes) == 1
    assert resumed(tmp_path / "a", remotes=remotes[:1]) == 1


def test_a_run_goes_on_from_a_rounded_remote_without_sending_it_back(tmp_path, folder_url):
    remotes = [Remote(folder_url, precision={"optimizer": "bf16"})]
    save_steps(tmp_path / "a", [1], remotes=remotes)
    before = files_in(folder_url)
    save_steps(tmp_path / "b", [], remotes=remotes)
    assert files_in(folder_url) == before
    save_steps(tmp_path / "b", [2], remotes=remotes)
    assert steps_in(folder_url) == [1, 2]


def test_a_step_that_the_last_process_did_not_push_goes_at_the_next_resume(tmp_path, folder_url):
    save_steps(tmp_path / "a", [1, 2])
    assert resumed(tmp_path / "a", remotes=[Remote(folder_url, every=1000)]) == 2
    assert steps_in(folder_url) == [2]


def test_a_frozen_base_is_sent_again_if_the_remote_lost_it(tmp_path, folder_url):
    with Run(tmp_path / "a", remotes=[folder_url]) as run:
        for step in (1, 2):
            shutil.rmtree(os.path.join(folder_url, "packs"), ignore_errors=True)
            run.save(step, {"frozen": noise(0), "w": noise(step)})
            run.wait()
    assert flat(Store(folder_url).load(2)) == flat({"frozen": noise(0), "w": noise(2)})


def test_a_missing_hub_repo_is_created_private(tmp_path, hub):
    for kind in ("datasets", "models", "buckets"):
        url = hub.new_url(kind, create=False)
        save_steps(tmp_path / kind, [1], remotes=[url])
        assert hub[url].private
        assert steps_in(url) == [1]


def test_pushes_to_a_hub_repo_take_a_commit_each_and_bounded_bytes(tmp_path, hub, hub_repo_url):
    repo, billed = hub[hub_repo_url], []
    with Run(tmp_path, keep=Keep(last=2), remotes=[hub_repo_url]) as run:
        for step in range(1, 11):
            run.save(step, state_at(step, 10_000))
            run.wait()
            assert repo.commits == step
            billed.append(repo.billed_bytes)
    assert max(billed) < 2 * 85_000
    assert flat(Store(hub_repo_url).load(9)) == flat(state_at(9, 10_000))


def test_pushes_to_a_hub_repo_merge(tmp_path, hub, hub_repo_url):
    with Run(tmp_path, keep=Keep(last=1, every=4), remotes=[hub_repo_url]) as run:
        run.save(1, state_at(1))
        run.wait()
        for step in range(2, 11):
            run.save(step, state_at(step))
    assert (hub[hub_repo_url].commits, steps_in(hub_repo_url)) == (2, [4, 8, 10])


def test_a_purge_beside_another_machines_push_takes_nothing_that_it_needs(tmp_path, hub, hub_repo_url):
    options = {"keep": Keep(last=1), "remotes": [hub_repo_url]}
    mixed = {"shared": state_at(1), "own": noise(9)}
    with Run(tmp_path / "a", **options) as rotating, Run(tmp_path / "b", "other", **options) as pushing:
        rotating.save(1, state_at(1))
        rotating.wait()

        def rotate_first(request):
            rotating.save(2, state_at(2))
            rotating.wait()
            return hub.answer(request)

        hub.intercept(rotate_first, match="/commit/", times=1)
        pushing.save(1, mixed)
        pushing.wait()
    assert hub.count("lfs-files/batch")
    assert flat(Store(hub_repo_url).load("other:1")) == flat(mixed)
    assert Store(hub_repo_url).verify().damaged == ()

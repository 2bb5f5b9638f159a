"""Tags, forks, and the other ways to name a step."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from casckpt import CasckptError, Keep, NotFoundError, Remote, Run, Store
from tests.helpers.runs import flat, resumed, save_steps, size_of, state_at, steps_in

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]


def tags_in(url):
    return {info.step: info.tags for info in Store(url).ls()}


@pytest.mark.parametrize("remote_url", ["folder", "s3"], indirect=True)
def test_a_tag_keeps_its_step_until_it_moves_even_on_another_machine(tmp_path, remote_url):
    options = {"keep": Keep(last=1), "remotes": [Remote(remote_url, every=1000)]}
    with Run(tmp_path / "a", **options) as run:
        run.save(1, state_at(1), tags=["good", "first"])
        run.save(2, state_at(2), tags="good")
        run.save(3, state_at(3))
    assert tags_in(tmp_path / "a") == tags_in(remote_url) == {1: ("first",), 2: ("good",), 3: ()}
    with Run(tmp_path / "b", **options) as run:
        run.resume(state_at(0))
        assert flat(run.load("good")) == flat(state_at(2))
        run.save(4, state_at(4), tags="good")
    assert tags_in(remote_url) == {1: ("first",), 4: ("good",)}


def test_tags_set_and_deleted_by_hand_follow_pushes_and_pulls(tmp_path, folder_url):
    save_steps(tmp_path / "a", [1, 2], remotes=[folder_url])
    first, second = Store(tmp_path / "a"), Store(tmp_path / "b")
    first.tag(1, "x")
    assert first.push(folder_url).sent_size < 2000
    second.pull(folder_url)
    second.tag(2, "x")
    second.push(folder_url)
    first.push(folder_url)
    assert tags_in(folder_url) == {1: (), 2: ("x",)}
    second.tag(2, "x", delete=True)
    second.push(folder_url)
    first.pull(folder_url)
    assert tags_in(tmp_path / "a") == {1: (), 2: ()}


def test_a_run_passes_on_a_tag_deleted_by_hand_before_the_step_goes(tmp_path, folder_url):
    store = tmp_path / "store"
    with Run(store, keep=Keep(last=1), remotes=[folder_url]) as run:
        run.save(1, state_at(1), tags="x")
        run.wait()
        Store(store).tag(1, "x", delete=True)
        run.save(2, state_at(2))
    assert steps_in(store) == steps_in(folder_url) == [2]


def test_a_tag_outlives_a_second_save_of_its_step(tmp_path):
    with Run(tmp_path, keep=Keep(last=1)) as run:
        run.save(1, state_at(1), tags="original")
        run.save(1, state_at(2))
        assert flat(run.load("original")) == flat(state_at(1))
        assert flat(run.load(1)) == flat(state_at(2))


def test_a_second_save_of_a_step_reaches_a_remote_that_took_the_first(tmp_path, folder_url):
    with Run(tmp_path / "store", remotes=[Remote(folder_url, every=10)]) as run:
        for values in (1, 2):
            run.save(10, state_at(values))
            run.wait()
            assert flat(Store(folder_url).load(10)) == flat(state_at(values))


def test_a_fork_shares_chunks_and_outlives_its_origin(tmp_path):
    save_steps(tmp_path, [1, 2], size=100_000)
    before, state = size_of(tmp_path), state_at(0, 100_000)
    with Run(tmp_path, "fork", keep=Keep(last=1)) as run:
        assert run.resume(state, "main:1") == 1
        run.save(2, state)
        assert run.info().parent == "main:1"
    assert size_of(tmp_path) - before < 10_000
    assert steps_in(tmp_path, "main") == [1, 2]
    Store(tmp_path).rm(1, 2, run="main")
    assert flat(Store(tmp_path).load("fork:latest")) == flat(state_at(1, 100_000))


def test_a_fork_finds_its_origin_on_a_remote_and_is_refused_if_repeated(tmp_path, folder_url):
    save_steps(tmp_path / "a", [1, 2], losses=[1, 2], keep=Keep(best="loss"), remotes=[folder_url])
    with Run(tmp_path / "b", "fork", remotes=[folder_url]) as run:
        assert run.resume(state_at(0), "main:best") == 1
        run.save(5, state_at(5))
    assert resumed(tmp_path / "c", name="fork", remotes=[folder_url]) == 5
    with pytest.raises(CasckptError, match="already has steps"):
        resumed(tmp_path / "c", "main:best", name="fork", remotes=[folder_url])


def test_refs_are_taken_as_typed(tmp_path):
    save_steps(tmp_path, [7, 100], losses=[1, 2], keep=Keep(best="loss"))
    with Run(tmp_path) as run:
        for ref in (7, "7", " 007 ", np.int64(7), 7.0, "Best", "main:7", " main : BEST", run.info(7).ref):
            assert run.info(ref).step == 7


@pytest.mark.parametrize(
    ("ref", "message"),
    [(8, "no step 8; it has 7"), ("last", "no tag 'last'.*latest"), ("other:latest", "'other' has no steps")],
)
def test_an_unknown_ref_is_an_error_and_never_a_fresh_start(tmp_path, ref, message):
    save_steps(tmp_path, [7])
    with pytest.raises(NotFoundError, match=message):
        resumed(tmp_path, ref)
    with pytest.raises(NotFoundError):
        resumed(tmp_path, ref, name="empty")


@pytest.mark.parametrize("pulling", [False, True])
def test_a_deleted_tag_does_not_return_to_a_step_that_was_in_another_store(tmp_path, pulling):
    with Run(tmp_path / "here") as run:
        for step in (1, 2, 3):
            run.save(step, {"step": step}, tags=["good"] if step < 3 else [])
    here, there = Store(tmp_path / "here"), Store(tmp_path / "there")
    here.push(tmp_path / "there")
    here.rm(1)
    here.tag(2, "good", delete=True)
    (here.pull if pulling else here.push)(tmp_path / "there")
    merged = here if pulling else there
    merged.rm(2)
    assert {info.step: info.tags for info in merged.ls()} == {1: (), 3: ()}


@pytest.fixture
def with_a_fork(tmp_path):
    """A store with the runs main and fork, whose steps 1 to 3 hold their numbers, plus 100 in the fork."""
    for name, offset in (("main", 0), ("fork", 100)):
        with Run(tmp_path / "store", name) as run:
            for step in (1, 2, 3):
                run.save(step, {"weight": np.full(1, offset + step, "float32")})
    return Store(tmp_path / "store")


def test_rm_refuses_a_ref_without_a_run_after_one_of_another_run(with_a_fork):
    with pytest.raises(CasckptError, match="write 'fork:2' or 'main:2'"):
        with_a_fork.rm("fork:1", 2)
    assert len(with_a_fork.ls()) == 6
    removed = with_a_fork.rm("fork:1", 2, run="main").removed
    assert {(info.run, info.step) for info in removed} == {("fork", 1), ("main", 2)}


@pytest.mark.parametrize("others", ["latest~1", "latest~1..latest~2"])
def test_a_forks_step_is_not_averaged_with_those_of_main_by_mistake(with_a_fork, tmp_path, others):
    with pytest.raises(CasckptError, match=f"write 'fork:{others}' or 'main:{others}'"):
        with_a_fork.export("fork:latest", tmp_path / "out", average=others)
    assert not (tmp_path / "out").exists()


def test_the_only_run_of_a_store_needs_naming_just_once_in_an_average(with_a_fork, tmp_path):
    with_a_fork.rm(run="main", all=True)
    with_a_fork.export("fork:latest", tmp_path / "out", average="latest~1..latest~2")
    assert load_file(tmp_path / "out" / "model.safetensors")["weight"] == 102


def test_a_run_that_is_not_found_comes_with_the_way_to_name_one(with_a_fork):
    with_a_fork.rm(run="main", all=True)
    with pytest.raises(NotFoundError, match=r"it has 'fork'\. Name the run, as in the ref 'fork:latest'"):
        with_a_fork.tag("latest", "release")
    with pytest.raises(NotFoundError, match="A glob goes with ls, log and gc"):
        with_a_fork.rm(run="f*", all=True)

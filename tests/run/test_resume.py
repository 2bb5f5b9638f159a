"""Saving in the background, and what `resume` does and refuses."""

import random
import shutil

import numpy as np
import pytest

from casckpt import CasckptError, CasckptWarning, DamagedError, Keep, NotFoundError, Run, Store
from tests.helpers import warm
from tests.helpers.runs import (
    PATIENCE,
    files_in,
    flat,
    flip_a_bit,
    resumed,
    save_steps,
    stalled,
    state_at,
    steps_in,
)
from tests.helpers.scripts import output_of

pytestmark = [pytest.mark.filterwarnings("error::casckpt.CasckptWarning"), pytest.mark.usefixtures("without_syncing")]


def test_an_empty_run_resumes_at_zero_and_changes_nothing(tmp_path, folder_url):
    assert resumed(tmp_path / "a" / "b", remotes=[folder_url]) == 0


def test_the_global_generators_go_on_where_they_were(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, state_at(1))
        expected = random.random(), np.random.random()
        run.resume(state_at(0))
        assert (random.random(), np.random.random()) == expected


def test_a_stalled_writer_stores_the_values_of_the_moment_of_saving(tmp_path, monkeypatch):
    state = state_at(1)
    with Run(tmp_path) as run:
        with stalled(monkeypatch, tmp_path) as waiting:
            run.save(1, state)
            assert waiting.wait(PATIENCE)
            state["model"]["w"] += 1
            state["optimizer"]["step"] += 1
            with pytest.raises(CasckptError, match="step 1 is still being saved"):
                run.wait(timeout=0.05)
        run.save(2, state)
        assert flat(run.load(1)) == flat(state_at(1))
        assert flat(run.load(2)) == flat(state)


def test_without_background_a_step_is_on_disk_when_save_returns(tmp_path):
    with Run(tmp_path, background=False, keep=Keep(last=1)) as run:
        for step in (1, 2):
            run.save(step, state_at(step))
            assert steps_in(tmp_path) == [step]
    assert resumed(tmp_path) == 2


@pytest.mark.parametrize("part", ["packs", "steps"])
class TestDamagedLatest:
    @pytest.fixture
    def store(self, tmp_path, folder_url, part):
        store = tmp_path / "store"
        save_steps(store, [1], remotes=[folder_url])
        before = files_in(store / part)
        save_steps(store, [2], remotes=[folder_url])
        for path in files_in(store / part).keys() - before.keys():
            flip_a_bit(path)
        return store

    def test_is_mended_from_a_remote(self, store, folder_url):
        assert resumed(store, remotes=[folder_url]) == 2
        assert Store(store).verify().damaged == ()

    def test_is_skipped_loudly_and_replaced_by_the_next_save(self, store):
        with Run(store, keep=Keep(last=2)) as run:
            with pytest.warns(CasckptWarning, match="OLDER STEP 1"):
                assert run.resume(state_at(0)) == 1
            run.save(2, state_at(2))
        assert resumed(store) == 2
        assert Store(store).verify().damaged == ()

    def test_is_an_error_when_asked_for_by_number(self, store):
        with pytest.raises(DamagedError, match="step 2"):
            resumed(store, 2)

    def test_is_an_error_when_no_step_is_intact(self, store):
        for path in files_in(store / "packs"):
            path.write_bytes(b"")
        state = state_at(0)
        with Run(store) as run, pytest.raises(DamagedError, match=r"no step .* is intact"):
            run.resume(state)
        assert flat(state) == flat(state_at(0))


def test_a_damaged_remote_gives_way_to_an_intact_one(tmp_path):
    remotes = [tmp_path / "first", tmp_path / "second"]
    save_steps(tmp_path / "a", [1], remotes=remotes)
    for path in files_in(remotes[0] / "packs"):
        flip_a_bit(path)
    assert resumed(tmp_path / "b", remotes=remotes) == 1


def test_a_run_that_lost_its_steps_is_not_taken_for_empty(tmp_path):
    save_steps(tmp_path, [1])
    shutil.rmtree(tmp_path / "steps" / "main" / "0")
    with pytest.raises(DamagedError, match="has had steps"):
        resumed(tmp_path)


def test_each_changed_field_of_the_config_is_shown_unless_allowed(tmp_path):
    saved = {"lr": 0.1, "data": {"name": "a", "mix": [1, 2]}, "clip": float("nan"), "old": 1}
    save_steps(tmp_path, [1], config=saved)
    assert resumed(tmp_path, config=saved) == 1
    state = state_at(0)
    changed = {"lr": 0.2, "data": {"name": "b", "mix": (1, 2)}, "clip": float("nan"), "new": None}
    with Run(tmp_path, config=changed) as run:
        with pytest.raises(CasckptError) as caught:
            run.resume(state, allow_changes="lr")
        lines = [line.strip() for line in str(caught.value).splitlines()[1:-1]]
        assert lines == ["data.name: 'a' -> 'b'", "old: 1 -> (absent)", "new: (absent) -> None"]
        assert flat(state) == flat(state_at(0))
        assert run.resume(state, allow_changes=["lr", "data", "old", "new"]) == 1
        assert run.info().config["lr"] == 0.1


@pytest.mark.parametrize("disk", ["same", "empty"])
def test_starting_over_without_resume_is_refused(tmp_path, folder_url, disk):
    options = {"keep": Keep(last=1), "remotes": [folder_url]}
    save_steps(tmp_path / "same", [10, 20], **options)
    before = files_in(folder_url)
    with Run(tmp_path / disk, **options) as run:
        for step in (1, 20):
            with pytest.raises(CasckptError, match=r"already at step 20.*call resume"):
                run.save(step, state_at(0))
    assert files_in(folder_url) == before
    assert resumed(tmp_path / "same") == 20


def test_a_later_step_needs_no_resume(tmp_path):
    save_steps(tmp_path, [1])
    with Run(tmp_path) as run:
        run.save(2, state_at(2))
        assert run.info().parent == "main:1"


def test_only_restores_part_of_the_state(tmp_path):
    save_steps(tmp_path, [1])
    state = state_at(0)
    with Run(tmp_path) as run:
        assert run.resume(state, only="model") == 1
        with pytest.raises(NotFoundError, match=r"'modle' matches nothing.*'model', 'optimizer'"):
            run.load(only="modle")
    assert flat(state) == flat(state_at(0) | {"model": state_at(1)["model"]})


def test_files_are_kept_as_they_were_at_the_save(tmp_path, folder_url):
    source = tmp_path / "tokenizer é"
    (source / "sub").mkdir(parents=True)
    (source / "sub" / "vocab.txt").write_text("one")
    (tmp_path / "notes").write_text("two")
    with Run(tmp_path / "a", remotes=[folder_url]) as run:
        run.save(1, state_at(1), files={"tok": source, "notes.txt": str(tmp_path / "notes")})
        (source / "sub" / "vocab.txt").write_text("changed")
    out = tmp_path / "out"
    with Run(tmp_path / "b", remotes=[folder_url]) as run:
        run.restore_files(out, 1)
    assert files_in(out) == {out / "tok" / "sub" / "vocab.txt": b"one", out / "notes.txt": b"two"}


def test_a_newer_format_is_refused_and_left_alone(tmp_path, folder_url):
    save_steps(tmp_path / "a", [1], remotes=[folder_url])
    for store in ("a", "remote"):
        (tmp_path / store / "format" / "casckpt-99").touch()
    before = files_in(folder_url)
    for attempt in (lambda: Run(tmp_path / "a"), Store(folder_url).ls, Store(folder_url).gc):
        with pytest.raises(CasckptError, match=r"format 99.*upgrade"):
            attempt()
    with pytest.warns(CasckptWarning, match="upgrade"), pytest.raises(CasckptError, match="upgrade"):
        resumed(tmp_path / "b", remotes=[folder_url])
    assert files_in(folder_url) == before


def test_three_torch_processes_end_like_one_and_workers_may_fork_during_a_save(tmp_path):
    unbroken, first, _, last = (
        warm.call("tests.run.jobs.train_with_torch", tmp_path / disk, until=until)
        for disk, until in [("unbroken", 5), ("chain", 2), ("chain", 3), ("chain", 5)]
    )
    assert first != last == unbroken
    assert not [path for path in files_in(tmp_path) if path.parent.name == "writers"]


def test_a_forked_child_neither_finishes_nor_holds_up_its_parents_save(tmp_path):
    script = """
        import os, sys, warnings, casckpt, pytest
        from tests.helpers.runs import stalled, state_at
        warnings.simplefilter("ignore", DeprecationWarning)
        with casckpt.Run(sys.argv[1], keep=casckpt.Keep(last=1)) as run:
            with stalled(pytest.MonkeyPatch(), sys.argv[1]) as waiting:
                run.save(1, state_at(1))
                waiting.wait()
                if not os.fork():
                    with pytest.raises(casckpt.CasckptError, match="forked"):
                        run.save(2, state_at(2))
                    sys.exit(0)
                assert os.wait()[1] == 0
    """
    output_of(script, tmp_path)
    assert steps_in(tmp_path) == [1]

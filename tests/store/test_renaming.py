"""`mv`: one name has the whole run, whatever cuts the rename off or runs beside it."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from casckpt import CasckptError, Keep, Publish, Remote, Run, Store
from casckpt._base.errors import DamagedError, NotFoundError, UsageError
from casckpt._store.repo.tombstones import put_tombstones
from tests.helpers.commands import failure, invoke
from tests.helpers.faults import Fault, injected, is_change
from tests.helpers.runs import PATIENCE, files_in, flat, flip_a_bit, resumed, save_steps, stalled, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

KEEP = Keep(last=1, best="loss")


def train(ckpt, **options):
    """Leaves step 1 (tagged), 3 (best by a later score) and 4, and the row of step 2."""
    save_steps(ckpt, [1], losses=[5], name="old", keep=KEEP, **options)
    Store(ckpt).tag(1, "paper", run="old")
    save_steps(ckpt, [2, 3], losses=[4, 6], name="old", keep=KEEP, **options)
    Store(ckpt).set_metrics(3, {"loss": 1}, run="old")
    save_steps(ckpt, [4], losses=[2], name="old", keep=KEEP, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def ckpt(original, tmp_path):
    return shutil.copytree(original, tmp_path / "ckpt")


def is_whole(url, run, latest=4):
    """False if the name is refused. What it does give has to be right."""
    with Store(url, threads=1) as store:
        try:
            store.info(run=run)
        except CasckptError as error:
            assert "renamed" in str(error) or "is not whole yet" in str(error) or "has no run" in str(error)
            return False
        for ref, step in {"paper": 1, "best": 3, "latest": latest}.items():
            assert flat(store.load(ref, run=run)) == flat(state_at(step))
        assert [row.step for row in store.history(run)] == list(range(1, latest + 1))
    return True


def packs_in(folder):
    return files_in(folder / "packs")


@pytest.mark.parametrize("kind", ["folder_url", "hub_repo_url"])
def test_a_run_goes_on_under_its_new_name_from_any_disk(tmp_path, kind, request):
    ckpt, remote = tmp_path / "ckpt", request.getfixturevalue(kind)
    train(ckpt, remotes=[remote])
    packs = packs_in(ckpt)
    invoke("mv", ckpt, "old", " Zoë 1/2 ")
    assert packs_in(ckpt) == packs
    for url in (ckpt, remote):
        assert Store(url).runs() == ["Zoë 1/2"] and is_whole(url, "Zoë 1/2")
    assert resumed(tmp_path / "empty", name="Zoë 1/2", remotes=[remote]) == 4
    Store(ckpt).tag(4, "final", run="Zoë 1/2")
    assert Store(remote).info("final").step == 4


def test_the_old_name_is_refused_until_it_is_freed(tmp_path):
    ckpt, remote, stale = tmp_path / "ckpt", tmp_path / "remote", tmp_path / "stale"
    train(ckpt, remotes=[remote])
    shutil.copytree(ckpt, stale)
    following = Store(ckpt).follow(run="old")
    next(following)
    Store(ckpt).rename("old", "new")
    with pytest.raises(CasckptError, match="renamed to 'new'"):
        next(following)
    for disk in (ckpt, stale, tmp_path / "empty"):
        with pytest.raises(UsageError, match="renamed to 'new'"):
            resumed(disk, name="old", remotes=[remote])
    with Run(ckpt, "old") as run, pytest.raises(UsageError, match="renamed to 'new'"):
        run.save(5, state_at(5))
    with Run(ckpt, "fork") as run, pytest.raises(NotFoundError, match="renamed to 'new'"):
        run.resume(state_at(0), "old:4")
    (tmp_path / "file").write_text("text")
    for command in (["push", stale, remote], ["pull", ckpt, stale], ["save", ckpt, tmp_path / "file", "--step", 9]):
        assert "renamed to 'new'" in failure(*command, "--run", "old", code=2)
    assert Store(ckpt).runs() == Store(remote).runs() == ["new"]
    invoke("rm", ckpt, "--run", "old", "--all", "--everywhere")
    save_steps(ckpt, [1], name="old", remotes=[remote])
    assert steps_in(remote, "old") == [1] and is_whole(remote, "new")


def test_names_can_be_swapped_and_taken_back(ckpt):
    save_steps(ckpt, [7], name="other")
    for old, new in (("old", "spare"), ("other", "old"), ("spare", "other"), ("other", "spare")):
        Store(ckpt).rename(old, new)
    assert Store(ckpt).runs() == ["old", "spare"] and is_whole(ckpt, "spare") and resumed(ckpt, name="old") == 7


def test_a_name_that_is_taken_anywhere_changes_nothing(tmp_path):
    ckpt, remote = tmp_path / "ckpt", tmp_path / "remote"
    train(ckpt, remotes=[remote])
    save_steps(tmp_path / "colleague", [1], name="new", remotes=[remote])
    before = files_in(tmp_path)
    assert f"{remote} already has another run" in failure("mv", ckpt, "old", "new", code=2)
    assert "has no run 'typo'" in failure("mv", ckpt, "typo", "free", code=3)
    assert "already named" in failure("mv", ckpt, "old", "old ", code=2)
    assert "80 bytes" in failure("mv", ckpt, "old", "x" * 81, code=2)
    assert files_in(tmp_path) == before


def test_a_remote_that_is_missing_is_named_and_a_second_try_reaches_it(tmp_path):
    ckpt, remote = tmp_path / "ckpt", tmp_path / "remote"
    train(ckpt, remotes=[remote])
    remote.rename(tmp_path / "away")
    assert str(remote) in failure("mv", ckpt, "old", "new", code=3)
    (tmp_path / "away").rename(remote)
    assert "renamed to 'new'" in failure("mv", ckpt, "old", "third", code=3)
    invoke("mv", ckpt, "old", "new")
    assert Store(remote).runs() == ["new"] and is_whole(remote, "new")


@pytest.mark.parametrize("damaged", ["steps/old/0/*.tag", "steps/old/0/*-score-*", "steps/old/0/4-4-*.bin"])
@pytest.mark.filterwarnings("ignore:metrics that were set on step")
def test_damage_is_not_renamed_out_of_sight(ckpt, damaged):
    flip_a_bit(next(ckpt.glob(damaged)))
    before = files_in(ckpt / "steps" / "old")
    with pytest.raises(DamagedError):
        Store(ckpt).rename("old", "new")
    assert files_in(ckpt / "steps" / "old") == before


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_running_job_loses_no_step_and_is_stopped(tmp_path, is_elsewhere):
    ckpt, remote, last = tmp_path / "ckpt", tmp_path / "remote", 4
    train(ckpt, remotes=[remote])
    run = Run(ckpt, "old", remotes=[remote])
    run.resume(state_at(0))
    run.wait()
    Store(remote if is_elsewhere else ckpt).rename("old", "new")
    with pytest.raises(UsageError, match=r"renamed to 'new'.*casckpt mv"):
        for last in (5, 6, 7):
            run.save(last, state_at(last))
            run.wait()
    with pytest.raises(UsageError, match="renamed to 'new'"):
        run.close()
    invoke("mv", ckpt, "old", "new")
    for url in (ckpt, remote):
        assert Store(url).runs() == ["new"] and is_whole(url, "new", latest=last)


def test_a_job_hears_of_a_rename_during_its_last_upload(tmp_path):
    ckpt, remote = tmp_path / "ckpt", tmp_path / "remote"
    train(ckpt, remotes=[remote])
    with ThreadPoolExecutor(1) as thread, Run(ckpt, "old", remotes=[Remote(remote, every=100)]) as run:
        run.resume(state_at(0))
        run.save(5, state_at(5))
        run.wait()
        with pytest.MonkeyPatch.context() as patch, stalled(patch, remote) as is_waiting:
            closing = thread.submit(run.close)
            assert is_waiting.wait(PATIENCE)
            patch.undo()
            Store(remote).rename("old", "new")
        with pytest.raises(UsageError, match="renamed to 'new'"):
            closing.result()
    invoke("mv", ckpt, "old", "new")
    assert is_whole(remote, "new", latest=5)


def test_a_run_does_not_inherit_the_remotes_of_its_names_last_owner(tmp_path):
    ckpt, remote = tmp_path / "ckpt", tmp_path / "remote"
    train(ckpt, remotes=[remote])
    save_steps(ckpt, [7], name="other")
    Store(ckpt).rename("old", "new")
    Store(ckpt).rename("other", "old")
    Store(ckpt).tag(7, "local", run="old")
    assert Store(remote).runs() == ["new"]


def test_another_run_of_the_old_name_in_a_former_remote_is_left_alone(tmp_path):
    ckpt, remote = tmp_path / "ckpt", tmp_path / "remote"
    train(ckpt, remotes=[remote])
    save_steps(tmp_path / "colleague", [7], name="old")
    Store(ckpt).rm(1, 3, 4, run="old")
    Store(ckpt).pull(tmp_path / "colleague")
    before = files_in(remote)
    for _ in range(2):
        with pytest.warns(match="another run named 'old'"):
            Store(ckpt).rename("old", "theirs")
    Store(ckpt).tag(7, "local", run="theirs")
    assert files_in(remote) == before


def test_a_rename_by_another_user_neither_trusts_the_remotes_nor_forgets_them(tmp_path, monkeypatch):
    ckpt, remote = tmp_path / "ckpt", tmp_path / "remote"
    train(ckpt, remotes=[remote])
    before = files_in(remote)
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
        assert "not contacted" in failure("mv", ckpt, "old", "new", code=2)
        assert "not contacted" in failure("rm", ckpt, "--run", "new", "--all", "--everywhere", code=2)
    assert files_in(remote) == before
    Store(ckpt).rename("old", "new")
    Store(ckpt).tag(4, "final", run="new")
    assert Store(remote).info("new:final").step == 4


def test_a_renamed_run_keeps_its_place_to_publish(tmp_path):
    options = {"remotes": [Publish(tmp_path / "public", only="model")]}
    save_steps(tmp_path / "ckpt", [1], name="old", **options)
    Store(tmp_path / "ckpt").rename("old", "middle")
    with Run(tmp_path / "ckpt", "middle") as run:
        run.save(2, state_at(2))
        run.save(3, state_at(3))
    save_steps(tmp_path / "ckpt", [4], name="middle", **options)
    assert '"step": 4' in (tmp_path / "public" / "casckpt.json").read_text()


def copies_of(ckpt):
    for at in itertools.count():
        yield at, shutil.copytree(ckpt, ckpt.with_name(f"copy {at}"))


@pytest.mark.parametrize("kind", ["crash", pytest.param("lost reply", marks=pytest.mark.slow)])
def test_a_rename_that_is_cut_off_at_any_change_leaves_a_whole_run(ckpt, kind, clock):
    """A kill at a listing or a read leaves what one at the next change does."""
    outcomes = set()
    for at, copy in copies_of(ckpt):
        with injected(Fault(kind, at, is_change)) as fault, suppress(CasckptError):
            Store(copy, threads=1).rename("old", "new")
        Store(copy, threads=1).gc()
        outcomes.add((is_whole(copy, "old"), is_whole(copy, "new")))
        Store(copy, threads=1).rename("old", "new")
        assert is_whole(copy, "new") and len(list(copy.glob("steps/old/**/*.*"))) == 0
        if not fault.since:
            break
    assert outcomes == {(False, True), (True, False)} if kind == "crash" else outcomes <= {(False, True), (True, False)}


def test_a_rename_that_is_given_up_as_advised_leaves_the_old_name_in_use(ckpt):
    given_up = 0
    for at, copy in copies_of(ckpt):
        with injected(Fault("crash", at, is_change)), suppress(CasckptError):
            Store(copy, threads=1).rename("old", "new")
        if not list(copy.glob("steps/old/to/*/*")):
            continue
        if not list(copy.glob("steps/new/from/*/*")):
            break
        invoke("rm", copy, "--run", "new", "--all")
        assert is_whole(copy, "old") and resumed(copy, name="old") == 4
        given_up += 1
    assert given_up


def test_a_copy_of_all_paths_is_not_taken_for_a_nodes_part(ckpt, tmp_path):
    Store(ckpt).push(tmp_path / "copy", only="*")
    Store(tmp_path / "copy").rename("old", "new")
    assert steps_in(tmp_path / "copy", "new") == [1, 3, 4]


class Meanwhile(Fault):
    """Lets another process act before one of the rename's requests, among those that `counts`."""

    def __init__(self, at, counts, action):
        super().__init__(None, at, counts)
        self._action = action

    def call(self, backend, method, args, options):
        if self._action and self._counts(method, args) and self._counted == self.at:
            action, self._action = self._action, None
            action()
        return super().call(backend, method, args, options)


def sees_or_changes(method, args):
    return is_change(method, args) or (method == "list" and args[0].startswith(("steps/old", "doomed")))


def rename_beside(copy, at, action):
    """Returns whether the rename got as far as that request."""
    with injected(Meanwhile(at, sees_or_changes, action)) as fault:
        Store(copy, threads=1).rename("old", "new")
    return bool(fault.since)


def test_a_score_that_lands_after_the_rename_has_ended_follows_its_step(ckpt):
    def rename_twice():
        Store(ckpt).rename("old", "middle")
        Store(ckpt).rename("middle", "new")

    with injected(Meanwhile(0, is_change, rename_twice)):
        Store(ckpt).set_metrics(4, {"accuracy": 0.5}, run="old")
    Store(ckpt).gc()
    assert Store(ckpt).info("new:4").metrics == {"loss": 2, "accuracy": 0.5}
    assert not list(ckpt.glob("steps/old/**/*.*"))


def test_a_job_that_saves_and_rotates_at_any_point_of_a_rename_is_told_or_taken_along(ckpt, clock):
    for at, copy in copies_of(ckpt):
        run, refusals = Run(copy, "old", keep=KEEP, background=False, threads=1), []
        run.resume(state_at(0))

        def save(run=run, refusals=refusals):
            try:
                with run:
                    run.save(5, state_at(5))
            except UsageError as refusal:
                refusals.append(refusal)

        if not rename_beside(copy, at, save):
            return run.close()
        if refusals:
            Store(copy, threads=1).rename("old", "new")
        Store(copy, threads=1).gc()
        assert Store(copy).runs() == ["new"]
        with Store(copy, threads=1) as store:
            for ref, step in {"paper": 1, "best": 3, "latest": 5}.items():
                assert flat(store.load(ref)) == flat(state_at(step))


@pytest.mark.slow
def test_a_collector_that_dooms_every_pack_at_any_point_of_a_rename_takes_no_chunk(ckpt, clock):
    for at, copy in copies_of(ckpt):

        def collect(copy=copy):
            with Store(copy, threads=1) as store:
                store._repo.refresh()
                put_tombstones(store._repo, list(store._repo.index.packs))
                store.gc()

        if not rename_beside(copy, at, collect):
            break
        Store(copy, threads=1).gc()
        assert is_whole(copy, "new")


def test_a_rename_back_at_any_point_of_a_rename_loses_no_step(ckpt, clock):
    for at, copy in copies_of(ckpt):

        def rename_back(copy=copy):
            with suppress(CasckptError):
                Store(copy, threads=1).rename("new", "old")

        if not rename_beside(copy, at, rename_back):
            break
        assert {info.step for info in Store(copy).ls()} == {1, 3, 4}
        for old, new in (("new", "old"), ("old", "new")):
            with suppress(NotFoundError, UsageError):
                Store(copy, threads=1).rename(old, new)
        assert is_whole(copy, "new") and not is_whole(copy, "old")

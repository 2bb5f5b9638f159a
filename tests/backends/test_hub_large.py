"""Pushes too large for one commit. Packs are tiny here, so that a step has as many as one of many gigabytes."""

import math
import subprocess
import sys

import pytest

from casckpt import CasckptError, CasckptWarning, Keep, Run, Store
from casckpt._backends.hub import chain
from casckpt._backends.urls import open_backend
from tests.helpers.runs import flat, noise, steps_in
from tests.servers.loopback import Reply

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]

COMMIT, UPLOAD = "^POST .*/commit/", "^PUT /storage/"
PACKS = 12


def state_at(step, packs=PACKS):
    # Each global random generator's state has a pack too.
    generators = 3 if "torch" in sys.modules else 2
    return {str(number): noise([step, number]) for number in range(packs - generators)}


@pytest.fixture(autouse=True)
def a_pack_for_each_tensor(monkeypatch):
    monkeypatch.setattr("casckpt._store.repo.writer.PACK_SIZE", 1)


@pytest.fixture
def url(hub, hub_repo_url, monkeypatch, clock):
    monkeypatch.setattr(chain, "FILES_PER_COMMIT", 5)
    hub.files_per_commit, hub.api_calls_per_window = 5, math.inf
    return hub_repo_url


def save(folder, step, url=None, packs=PACKS):
    with Run(folder, keep=Keep(last=1), remotes=[url] if url else []) as run:
        run.resume(state_at(0, packs))
        run.save(step, state_at(step, packs))


def names_in(url, prefix):
    return open_backend(url).list(prefix)


def before_commit(hub, number, act):
    """Calls `act` just before the Hub looks at the commit of that number, counted from now."""
    hub.intercept(hub.answer, match=COMMIT, times=number - 1)
    hub.intercept(lambda request: (act(), hub.answer(request))[1], match=COMMIT, times=1)


@pytest.mark.slow
def test_a_step_with_the_packs_of_ten_gigabytes(hub, hub_repo_url, tmp_path):
    hub.api_calls_per_window = math.inf
    for step, commits in [(1, 8), (2, 8 + 14)]:
        save(tmp_path, step, hub_repo_url, packs=620)
        assert (hub[hub_repo_url].commits, len(names_in(hub_repo_url, "packs/"))) == (commits, 620)
    assert flat(Store(hub_repo_url).load()) == flat(state_at(2, 620))


def test_every_commit_of_a_rotating_push_leaves_whole_steps(hub, url, tmp_path):
    save(tmp_path, 1, url)
    repo, start = hub[url], hub[url].commits
    hub.fail(503, match="/lfs-files/batch")  # So that the earlier commits can still be read.
    with pytest.warns(CasckptWarning, match="quota"):
        save(tmp_path, 2, url)
    assert repo.commits - start > 4 and not names_in(url, "writers/")
    seen = []
    for number, commit in enumerate([*repo.branches["main"].history()][: repo.commits - start]):
        repo.branches[f"at{number}"] = commit
        (step,) = steps_in(f"{url}@at{number}")
        assert flat(Store(f"{url}@at{number}").load()) == flat(state_at(step))
        seen.append(step)
    assert seen == sorted(seen, reverse=True) and set(seen) == {1, 2}


@pytest.mark.slow
def test_a_collector_between_two_commits_spares_the_packs(hub, url, tmp_path):
    def collect_in_another_process():
        command = [sys.executable, "-m", "casckpt", "gc", url]
        subprocess.run(command, check=True, capture_output=True)
        open_backend(url).put("notes", [])

    save(tmp_path, 1)
    before_commit(hub, 3, collect_in_another_process)
    Store(tmp_path).push(url)
    assert hub.count(UPLOAD) == PACKS + 2  # The manifest goes once for each attempt.
    assert flat(Store(url).load()) == flat(state_at(1)) and not names_in(url, "writers/")


def test_packs_that_a_collector_took_between_two_commits_are_sent_again(hub, url, tmp_path):
    def revoke_and_collect():
        open_backend(url).delete(names_in(url, "writers/"))
        assert names_in(url, "packs/")
        Store(url).gc()
        assert not names_in(url, "packs/")

    save(tmp_path, 1)
    before_commit(hub, 3, revoke_and_collect)
    Store(tmp_path).push(url)
    assert hub.count(UPLOAD) > PACKS + 2
    assert flat(Store(url).load()) == flat(state_at(1)) and Store(url).verify().damaged == ()


def test_a_lost_reply_does_not_break_the_chain(hub, url, tmp_path):
    save(tmp_path, 1)
    hub.drop_reply(match=COMMIT, times=math.inf)
    Store(tmp_path).push(url)
    assert (hub.count(UPLOAD), hub.count(COMMIT)) == (PACKS + 1, hub[url].commits)
    assert flat(Store(url).load()) == flat(state_at(1))


def test_a_push_that_ran_out_of_commits_goes_on_from_those_that_landed(hub, url, tmp_path):
    save(tmp_path, 1)
    hub.commits_per_hour = 2
    with pytest.raises(CasckptError, match="rate limit"):
        Store(tmp_path).push(url)
    landed, hub.commits_per_hour = len(names_in(url, "packs/")), 128
    assert landed and steps_in(url) == []
    hub.reset_counts()
    Store(tmp_path).push(url)
    assert hub.count(UPLOAD) == PACKS - landed + 1
    assert flat(Store(url).load()) == flat(state_at(1))


def test_a_step_counts_as_pushed_though_the_old_packs_could_not_be_deleted(hub, url, tmp_path, monkeypatch):
    # Room in one commit for the two manifests, the two segments of the log, the lease and the note of deleted files.
    monkeypatch.setattr(chain, "FILES_PER_COMMIT", 6)
    hub.files_per_commit = 6
    save(tmp_path, 1, url)
    hub.intercept(lambda r: hub.answer(r) if b'"lfsFile"' in r.body else Reply(412), match=COMMIT)
    with pytest.warns(CasckptWarning, match="quota"):
        save(tmp_path, 2, url)
    hub.recover()
    assert steps_in(url) == [2] and len(names_in(url, "packs/")) > PACKS
    save(tmp_path, 3, url)
    assert len(names_in(url, "packs/")) == PACKS and len(hub[url].lfs) == PACKS + 1


def test_long_chains_stay_within_the_hours_ration(hub, url):
    backend = open_backend(url)
    hub.files_per_commit = 100
    for count in (20, 1000, 1):
        before = hub[url].commits
        with backend.transaction("Push"):
            for number in range(count):
                backend.put(f"packs/a/{count}-{number}.bin", [])
        commits = hub[url].commits - before
        assert commits < 55 and commits * 3600 / backend.push_interval < 60
    assert backend.push_interval == 65

"""No run starts at 0, or from an older step, unless the user says so."""

import re
import shlex
import shutil
from contextlib import suppress

import pytest

from casckpt import CasckptError, Keep, Remote, Run
from tests.helpers.commands import invoke
from tests.helpers.mishaps import exact_steps, packs_in
from tests.helpers.runs import flat, heard, resumed, save_steps, state_at
from tests.helpers.scripts import run_forked

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.mark.parametrize("others", [[], ["unmounted/remote"]], ids=["alone", "beside a dead one"])
@pytest.mark.filterwarnings(
    "ignore:a push failed",
    "ignore:checkpoints cannot be pushed for now",
    "ignore:not pushed to",
    "ignore:resuming without",
)
def test_resuming_offline_still_uses_a_remote_that_answers(tmp_path, local, remote, others):
    save_steps(remote, [1, 2])
    state = state_at(0)
    run = Run(local, remotes=[*(Remote(tmp_path / other, required=False) for other in others), remote])
    try:
        assert run.resume(state, offline=True) == 2
    finally:
        with suppress(CasckptError):
            run.close()
    assert flat(state) == flat(state_at(2))


def packs_alone(folder):
    save_steps(folder, [1])
    shutil.rmtree(folder / "steps")
    return "pack"


def a_store_one_folder_deeper(folder):
    save_steps(folder / "inner", [1])
    return "inner"


def files_named(name):
    def make(folder):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"weights")
        return name.partition("/")[0]

    return pytest.param(make, id=name)


FOREIGN_FILES = ["checkpoint-500/optimizer.bin", "last.pt", "model.safetensors"]


@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.parametrize("leave", [packs_alone, a_store_one_folder_deeper, *map(files_named, FOREIGN_FILES)])
def test_starting_at_0_beside_signs_of_an_earlier_run_is_refused(tmp_path, local, remote, leave, where):
    sign = leave(tmp_path / where)
    with pytest.raises(CasckptError, match="starting from step 0 is refused") as caught:
        resumed(local, remotes=[remote])
    assert str(tmp_path / where) in str(caught.value)
    assert sign in str(caught.value).replace(str(tmp_path), "")


def test_the_advice_for_packs_without_steps_allows_a_fresh_start(local):
    packs_alone(local)
    with pytest.raises(CasckptError) as caught:
        resumed(local)
    invoke(*shlex.split(re.findall("`casckpt (.*?)`", str(caught.value))[0]))
    assert resumed(local) == 0


@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.parametrize("cut", ["die()", "raise KeyboardInterrupt"])
def test_a_run_whose_first_save_or_push_was_cut_off_starts_by_itself(tmp_path, local, remote, where, cut):
    script = f"""
        import sys
        from casckpt._backends.folder import FolderBackend
        from tests.helpers.runs import die, save_steps
        put = FolderBackend.put
        def cut_put(backend, name, parts):
            if backend.url == sys.argv[3] and name.startswith("steps/"):
                {cut}
            put(backend, name, parts)
        FolderBackend.put = cut_put
        save_steps(sys.argv[1], [1], remotes=[sys.argv[2]], background=False)
    """
    assert run_forked(script, local, remote, tmp_path / where).returncode
    assert packs_in(tmp_path / where)
    save_steps(local if where == "local" else tmp_path / "new disk", [1], remotes=[remote])
    assert exact_steps(remote) == [1]
    assert not list((tmp_path / where).glob("writers/*"))


def test_a_remote_inside_the_store_is_no_sign_of_an_earlier_run(local):
    save_steps(local / "backup", [1], name="other")
    assert resumed(local, remotes=[local / "backup"]) == 0


@pytest.mark.parametrize("ref", ["latest", "healthy"])
def test_an_empty_run_starts_at_0(local, ref):
    assert resumed(local, ref) == 0


def test_a_save_without_a_resume_and_with_another_config_is_refused(tmp_path, local, remote):
    options = {"keep": Keep(last=1), "remotes": [remote]}
    save_steps(local, [1, 2], config={"lr": 0.1}, **options)
    for disk in (local, tmp_path / "new disk"):
        with Run(disk, config={"lr": 0.2}, **options) as run, pytest.raises(CasckptError, match=r"lr: 0.1 -> 0.2"):
            run.save(100, state_at(100))
    assert exact_steps(local) == exact_steps(remote) == [2]


@pytest.mark.parametrize("name", FOREIGN_FILES[:2])
def test_starting_at_0_beside_a_hub_repo_of_plain_checkpoints_is_refused(local, hub_repo_url, hub_api, name):
    repo = {"repo_id": hub_repo_url.removeprefix("hf://datasets/"), "repo_type": "dataset"}
    hub_api.create_repo(**repo, private=True, exist_ok=True)
    hub_api.upload_file(**repo, path_or_fileobj=b"weights", path_in_repo=name)
    with pytest.raises(CasckptError, match=name.partition("/")[0]):
        resumed(local, remotes=[hub_repo_url])


def test_a_first_start_is_quiet_beside_other_runs_and_unrelated_files(local, remote):
    save_steps(local, [1], name="other", remotes=[remote])
    (local / "notes.txt").write_text("lr was too high")
    with heard() as warnings:
        assert resumed(local, remotes=[remote]) == 0
    assert warnings() == ""


@pytest.mark.filterwarnings("ignore:checkpoints cannot be pushed for now", "ignore:resuming without")
def test_starting_at_0_without_an_answer_from_an_optional_remote_needs_offline(tmp_path, local):
    with Run(local, remotes=[Remote(tmp_path / "unmounted/remote", required=False)]) as run:
        with pytest.raises(CasckptError, match=r"offline=True.*unmounted"):
            run.resume(state_at(0))
        assert run.resume(state_at(0), offline=True) == 0


def test_loading_latest_or_best_needs_an_answer_from_each_required_remote(tmp_path, local, remote):
    save_steps(local, [1], losses=[2], keep=Keep(best="loss"), remotes=[remote])
    save_steps(tmp_path / "elsewhere", [2], losses=[1], keep=Keep(best="loss"), remotes=[remote])
    with Run(local, remotes=[remote]) as run:
        remote.rename(tmp_path / "away")
        for ref in ("latest", "best"):
            with pytest.raises(CasckptError, match="did not answer; to take step 1, pass that number"):
                run.load(ref)
        assert flat(run.load(1)) == flat(state_at(1))


def test_escape_codes_in_a_name_reach_no_warning_or_error(tmp_path, local):
    odd = tmp_path / "\x1b[2Jgone" / "remote"
    with heard() as warnings, pytest.raises(CasckptError) as caught:
        resumed(local, name="\x1b[31mred", remotes=[Remote(odd, required=False)])
    for text in (warnings(), str(caught.value)):
        assert "\x1b" not in text and "[2Jgone" in text

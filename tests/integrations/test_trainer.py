"""The Trainer callback. The model's best step is always 4, of 12; an epoch has 5 steps."""

import functools
import shutil

import pytest
from safetensors.numpy import load_file

import casckpt
from tests.helpers import warm
from tests.helpers.runs import steps_in
from tests.helpers.versions import version_of

TOKEN = "hf_" + "x7" * 17
train = functools.partial(warm.call, "tests.integrations.trainer_jobs.train")
needs_jit = pytest.mark.skipif(version_of("transformers") < (5,), reason="enable_jit_checkpoint is newer")


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An unbroken run without casckpt."""
    cached = functools.cache(lambda **how: train(tmp_path_factory.mktemp("plain"), stored=False, **how))
    return lambda peft=False, **how: cached(peft=peft, **how)


@pytest.fixture(scope="module")
def stopped_at_6(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halfway")
    train(folder, term_at=6, save_total_limit=None)
    return folder


@pytest.fixture
def halfway(stopped_at_6, tmp_path):
    """A disk on which training has saved steps 2, 4 and 6."""
    return shutil.copytree(stopped_at_6, tmp_path / "disk")


@pytest.mark.parametrize("peft", [False, True])
def test_killed_and_resumed_on_an_empty_disk(tmp_path, remote, plain, peft):
    assert train(tmp_path / "first", remote=remote, peft=peft, kill_at=9) == warm.KILLED
    resumed, unbroken = train(tmp_path / "second", remote=remote, peft=peft, output_dir="else wère"), plain(peft=peft)
    assert resumed["steps"] == [9, 10, 11, 12]
    assert resumed["digests"][12] == unbroken["digests"][12]
    assert resumed["weights"] == unbroken["weights"] == unbroken["digests"][4] != unbroken["digests"][12]
    assert resumed["folders"] == {10: [4, 10], 12: [4, 12], "end": [4]}
    assert steps_in(remote) == [4, 12]
    assert not resumed["warnings"]
    assert resumed["events"][0] == ("resumed", 8) and {("saved", 10), ("pushed", 12)} < set(resumed["events"])


@pytest.mark.parametrize(("limit", "kept"), [(2, [4, 10, 12]), (None, [2, 4, 6, 8, 10, 12])])
def test_save_total_limit_rotates_the_store_and_only_the_best_stays_a_folder(tmp_path, remote, limit, kept):
    result = train(tmp_path, remote=remote, save_total_limit=limit)
    assert steps_in(tmp_path / "ckpt") == kept
    assert result["folders"] == {2: [2], 4: [2, 4], 6: [4, 6], 8: [4, 8], 10: [4, 10], 12: [4, 12], "end": [4]}
    best = casckpt.Store(remote).info("trainer-best")
    assert (best.step, best.metrics["eval_distance"]) == (4, 0)
    assert casckpt.Store(remote).info("best").step == 4
    casckpt.Store(remote).export("trainer-best", tmp_path / "model")
    assert all(name.startswith("transformer.") for name in load_file(tmp_path / "model" / "model.safetensors"))


def test_a_restart_that_does_not_resume_is_refused_before_it_trains(tmp_path, remote):
    train(tmp_path / "first", remote=remote, max_steps=4)
    for disk in ("first", "empty"):
        with pytest.raises(casckpt.CasckptError, match=r"already at step 4.*callback\.resume"):
            train(tmp_path / disk, remote=remote, resume=None, save_steps=6)
    assert not list((tmp_path / "empty").glob("out/*"))
    assert steps_in(remote) == [4]


def test_so_is_a_second_train_in_one_process(tmp_path):
    with pytest.raises(casckpt.CasckptError, match="already at step 2"):
        train(tmp_path, max_steps=2, again=True)


@pytest.mark.parametrize(
    "jit", [{}, pytest.param({"enable_jit_checkpoint": True}, marks=needs_jit)], ids=["plain", "jit"]
)
def test_sigterm_saves_the_step_and_stops(tmp_path, remote, plain, jit):
    stopped = train(tmp_path / "first", remote=remote, term_at=7, **jit)
    assert (stopped["steps"][-1], stopped["exit_code"]) == (7, 143)
    resumed = train(tmp_path / "second", remote=remote)
    assert resumed["steps"][0] == 8
    assert resumed["digests"][12] == plain()["digests"][12]
    assert resumed["weights"] == plain()["weights"]


@needs_jit
def test_trainers_own_sigterm_checkpoint_is_stored(tmp_path, remote):
    rarely = dict(remote=remote, save_steps=6, eval_steps=6)
    train(tmp_path / "first", term_at=8, enable_jit_checkpoint=True, only_trainers_handler=True, **rarely)
    assert steps_in(remote) == [6, 7]
    assert train(tmp_path / "second", term_at=8, **rarely)["steps"] == [8]


def test_a_stop_within_an_epoch_is_not_evaluated_as_its_end(tmp_path, remote, plain):
    by_epoch = dict(eval_strategy="epoch", save_strategy="epoch")
    train(tmp_path / "first", remote=remote, term_at=4, **by_epoch)
    resumed, unbroken = train(tmp_path / "second", remote=remote, **by_epoch), plain(**by_epoch)
    assert resumed["evaluated"] == unbroken["evaluated"] == [5, 10, 12]
    assert resumed["weights"] == unbroken["weights"]


def test_the_time_limit_ends_training_with_a_pushed_step(tmp_path, remote):
    timed = dict(save_strategy="no", eval_strategy="no", load_best_model_at_end=False, max_steps=10_000)
    result = train(tmp_path, remote=remote, options={"time_limit": "1h"}, step_seconds=300, **timed)
    last = result["steps"][-1]
    assert 1 < last < 12 and result["exit_code"] == 0
    assert steps_in(remote) == [last]


def test_every_saves_where_trainer_would_not_and_at_the_end(tmp_path):
    never = dict(save_strategy="no", eval_strategy="no", load_best_model_at_end=False, save_total_limit=None)
    assert train(tmp_path, options={"every": 5}, **never)["folders"]["end"] == []
    assert steps_in(tmp_path / "ckpt") == [5, 10, 12]


def test_the_hub_token_is_left_out_with_one_warning(tmp_path, remote):
    (warning,) = train(tmp_path / "first", remote=remote, hub_token=TOKEN, max_steps=4)["warnings"]
    assert "training_args.bin" in warning
    assert TOKEN.encode() in (tmp_path / "first/out/checkpoint-4/training_args.bin").read_bytes()
    casckpt.Store(remote).restore("latest", tmp_path / "restored")
    restored = {file.name: file.read_bytes() for file in (tmp_path / "restored").iterdir()}
    assert "optimizer.pt" in restored
    assert not any(TOKEN.encode() in data for data in restored.values())
    assert train(tmp_path / "second", remote=remote, max_steps=6)["steps"] == [5, 6]


@pytest.mark.parametrize("how", [dict(resume="main:4", options={"name": "fork"}), dict(resume=4)])
def test_an_earlier_step_and_another_runs_step_can_be_resumed(halfway, plain, how):
    shutil.rmtree(halfway / "out")
    result = train(halfway, term_at=5, **how)
    assert result["digests"] == {5: plain()["digests"][5]}


def test_a_damaged_latest_step_gives_way_to_an_older_one(halfway):
    before = set((halfway / "ckpt/packs").rglob("*.bin"))
    train(halfway, save_total_limit=None, term_at=8)
    for pack in set((halfway / "ckpt/packs").rglob("*.bin")) - before:
        pack.unlink()
    result = train(halfway, save_total_limit=None, term_at=8)
    assert result["steps"] == [7, 8]
    assert any("OLDER STEP 6" in warning for warning in result["warnings"])


def test_the_best_folder_keeps_no_empty_file_in_place_of_another_nodes_zero_partition(halfway):
    (folder := halfway / "out/checkpoint-4/global_step4").mkdir()
    own, other = (folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))
    own.write_bytes(b"a partition")
    other.touch()
    train(halfway, term_at=7)
    assert list(folder.iterdir()) == [own]


def test_sigterm_at_one_of_two_ranks(tmp_path, remote):
    on_two = functools.partial(warm.call, "tests.integrations.trainer_jobs.train_on_two_ranks", max_steps=8)
    stopped = on_two(tmp_path / "first", remote=remote, term_at=5)
    assert [(rank["steps"][-1], rank["exit_code"]) for rank in stopped] == [(5, 143)] * 2
    resumed, unbroken = on_two(tmp_path / "second", remote=remote), on_two(tmp_path / "plain", stored=False)
    assert [rank["steps"] for rank in resumed] == [[6, 7, 8]] * 2
    assert len({(rank["digests"][8], rank["weights"]) for rank in resumed + unbroken}) == 1


@pytest.mark.slow
def test_the_other_ranks_wait_past_ddp_timeout_and_hear_of_a_failure(tmp_path, remote):
    for resumed, failure in warm.call("tests.integrations.trainer_jobs.outlast_ddp_timeout", tmp_path, remote=remote):
        assert resumed == "out/checkpoint-1" and "step 7" in failure


def test_ranks_on_a_tpu_agree_without_torch_distributed(tmp_path):
    on_two = functools.partial(warm.call, "tests.integrations.trainer_jobs.imitate_two_tpu_ranks", tmp_path)
    assert on_two(term_at=3) == [{"resumed": None, "stopped_at": 3}] * 2
    assert on_two(term_at=5) == [{"resumed": "out/checkpoint-3", "stopped_at": 5}] * 2
    assert steps_in(tmp_path / "ckpt") == [3, 5]
    casckpt.Store(tmp_path / "ckpt").restore(5, tmp_path / "restored")
    assert {file.name for file in (tmp_path / "restored").glob("rng_*")} == {"rng_state_0.pth", "rng_state_1.pth"}


def test_compact_rounds_the_moments_in_optimizer_pt_and_trainer_resumes_from_it(tmp_path, remote, plain):
    compact = {"remote": remote, "options": {"precision": "compact"}}
    assert train(tmp_path / "first", kill_at=9, **compact) == warm.KILLED
    resumed = train(tmp_path / "second", **compact)
    assert resumed["steps"] == [9, 10, 11, 12] and not resumed["warnings"]
    assert resumed["weights"] == plain()["weights"] and resumed["digests"][12] != plain()["digests"][12]
    rounded = [tensor for tensor in casckpt.Store(remote).show().tensors if tensor.rounded_to]
    assert {(tensor.file, tensor.path.rpartition(".")[2]) for tensor in rounded} == {
        ("optimizer.pt", "exp_avg"),
        ("optimizer.pt", "exp_avg_sq"),
    }


def test_a_program_with_its_own_handler_goes_on_after_sigterm(tmp_path):
    result = train(tmp_path, term_at=3, own_handler=True)
    assert (result["steps"][-1], result["exit_code"]) == (3, 0)


@pytest.mark.slow
def test_a_fork_at_a_new_rate_is_terminated_and_resumes_on_an_empty_disk(tmp_path, remote):
    base = train(tmp_path / "base", remote=remote, term_at=6)
    tuned = dict(remote=remote, fork="main:6", learning_rate=3e-2, weight_decay=0.1)
    unbroken = train(tmp_path / "unbroken", options={"name": "unbroken"}, **tuned)
    assert train(tmp_path / "first", options={"name": "fork"}, term_at=9, **tuned)["exit_code"] == 143
    casckpt.Store(remote).rm("main:4")
    resumed = train(tmp_path / "second", options={"name": "fork"}, **tuned)
    assert resumed["steps"] == [10, 11, 12] and resumed["exit_code"] == 0 and not resumed["warnings"]
    for step, groups in (unbroken["options"] | resumed["options"]).items():
        rate = pytest.approx(3e-2 * (13 - step) / 12)
        assert groups == [(rate, 0.1), (rate, 0.0)]
    assert resumed["digests"][12] == unbroken["digests"][12]
    assert resumed["weights"] == base["digests"][4]
    assert casckpt.Store(remote).info("fork:best").metrics["eval_distance"] == 0


def test_a_fork_whose_first_save_was_cut_off_starts_from_its_parent_again(halfway, plain):
    forking = dict(options={"name": "fork"}, fork="main:6", learning_rate=3e-2)
    assert train(halfway, term_at=7, **forking)["weights"] == plain()["weights"]
    casckpt.Store(halfway / "ckpt").rm("fork:7")
    again = train(halfway, term_at=7, **forking)
    assert again["options"] == {7: [(pytest.approx(1.5e-2), 0.0)] * 2}


@pytest.mark.parametrize(
    ("edit", "rates"), [({"learning_rate": 3e-2}, [3e-2, 3e-2]), ({"bias_rate": 0.2}, [1e-2, 0.2])], ids=["args", "own"]
)
def test_an_edited_rate_is_refused_until_the_script_says_whose_counts(tmp_path, edit, rates):
    before = {"bias_rate": 0.1} if "bias_rate" in edit else {}
    train(tmp_path, term_at=1, **before)
    with pytest.raises(casckpt.CasckptError, match=r"built with lr=.*keep_hyperparameters=True.*=False"):
        train(tmp_path, **edit)
    saved = train(tmp_path, term_at=2, keep_hyperparameters=False, **edit)["options"][2]
    assert [rate for rate, _ in saved] == pytest.approx([1e-2 * 11 / 12, before.get("bias_rate", 1e-2) * 11 / 12])
    own = train(tmp_path, term_at=4, keep_hyperparameters=True, **edit)["options"][4]
    assert [rate for rate, _ in own] == pytest.approx([rate * 9 / 12 for rate in rates])


def test_a_best_step_that_is_gone_is_refused(halfway):
    shutil.rmtree(halfway / "out")
    casckpt.Store(halfway / "ckpt").rm(4)
    with pytest.raises(casckpt.NotFoundError, match=r"best step so far, 4.*load_best_model_at_end=False"):
        train(halfway)
    assert train(halfway, term_at=8, load_best_model_at_end=False)["steps"] == [7, 8]
    assert casckpt.Store(halfway / "ckpt").info("trainer-best").step == 8


def test_a_latest_step_with_nan_is_refused(tmp_path):
    unranked = dict(load_best_model_at_end=False, metric_for_best_model=None, eval_strategy="no", max_steps=4)
    train(tmp_path, resume="healthy", nan_at=3, **unranked)
    with pytest.raises(casckpt.CasckptError, match=r"step 4.*suspect"):
        train(tmp_path, **unranked)
    assert train(tmp_path, resume="healthy", **unranked)["steps"] == [3, 4]


def test_trainers_own_checkpoints_refuse_a_start_from_nothing_but_those_of_a_killed_first_save_do_not(tmp_path):
    own, killed = tmp_path / "own", tmp_path / "killed"
    train(own, stored=False, max_steps=2)
    assert train(killed, kill_at=1) == warm.KILLED
    shutil.copytree(own / "out/checkpoint-2", killed / "out/checkpoint-2")
    assert train(killed, max_steps=2)["steps"] == [1, 2]
    with pytest.raises(casckpt.CasckptError, match=r"holds .?checkpoint-2.*another output_dir"):
        train(own)
    assert train(own, resume=None, start=True, max_steps=4)["steps"] == [3, 4]

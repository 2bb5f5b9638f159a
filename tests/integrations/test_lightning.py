"""Lightning's CheckpointIO. Of 6 epochs of 4 steps, the best are 3 and then 1."""

import functools
import importlib.util
import math
import shutil
import subprocess

import pytest

import casckpt
from tests.helpers import warm
from tests.helpers.commands import invoke
from tests.helpers.runs import command, size_of
from tests.helpers.versions import version_of

fit = functools.partial(warm.call, "tests.integrations.lightning_jobs.fit")
load = functools.partial(warm.call, "tests.integrations.lightning_jobs.load")


def steps(store):
    return sorted({info.step for info in casckpt.Store(store).ls()})


def outcome(result):
    return result["weights"], result["best"], result["waited"], set(result["files"])


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "a dïsk"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An unbroken run without casckpt."""
    return fit(tmp_path_factory.mktemp("plain"), stored=False)


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_killed_and_resumed_on_an_empty_disk(disk, remote, plain, package):
    assert fit(disk, remote=remote, kill_at=13, package=package) == warm.KILLED
    shutil.rmtree(disk)
    resumed = fit(disk, remote=remote, package=package)
    assert resumed["epochs"][-1] == 5 and resumed["epochs"][0] >= 2
    assert outcome(resumed)[:3] == outcome(plain)[:3]
    assert max(resumed["files"].values()) < 1000
    assert not resumed["warnings"]


def test_the_logged_metrics_give_a_curve_and_a_best_step(disk, remote):
    fit(disk, remote=remote, epochs=5, save_top_k=3, save_last=False)
    store = casckpt.Store(remote)
    assert [(save.step, save.metrics) for save in store.history()] == [
        (4 * epoch, {"score": score}) for epoch, score in enumerate([5, 2, 4, 1], 1)
    ]
    assert store.info("best").step == store.info("*:best").step == 16


@pytest.mark.parametrize(
    ("recent", "scores"),
    [
        (dict(every_n_train_steps=2, monitor="step", mode="max"), {4: 5, 8: 2}),
        (dict(), {4: 5, 8: 2, 12: 4}),
    ],
)
def test_a_callback_for_recent_steps_gets_no_stale_score_and_does_not_name_the_best(disk, recent, scores):
    fit(disk, epochs=3, save_top_k=1, save_last=False, first_checkpointing=dict(filename="{step}", **recent))
    store = casckpt.Store(disk / "ckpt")
    assert {save.step: save.metrics["score"] for save in store.history() if save.metrics} == scores
    assert store.info("best").step == store.info("*:best").step == 8


def test_the_best_stays_when_lightning_forgets_it_in_another_dirpath(disk):
    fit(disk, epochs=2)
    fit(disk, epochs=3, dirpath="moved")
    assert casckpt.Store(disk / "ckpt").info("best").step == 8
    fit(disk, epochs=4, dirpath="moved")
    assert casckpt.Store(disk / "ckpt").info("best").step == 16


@pytest.mark.skipif(version_of("lightning") < (2, 6), reason="save_on_exception is newer")
def test_the_best_stays_when_a_save_for_an_exception_takes_its_path(disk):
    fit(disk, term_at=9, save_on_exception=True, filename="best", save_top_k=1)
    assert casckpt.Store(disk / "ckpt").info("best").step == 8


def test_a_score_of_nan_is_not_the_best(disk):
    fit(disk, epochs=1, scores=[math.nan] * 6)
    with pytest.raises(casckpt.NotFoundError):
        casckpt.Store(disk / "ckpt").info("best")


def test_events_account_for_every_step_in_the_store(disk, remote):
    events = fit(disk, remote=remote, epochs=4, save_top_k=1, save_last=False)["events"]
    local = sorted((kind, step) for kind, step, store in events if store == "ckpt")
    assert local == [("removed", 4), ("removed", 8), ("saved", 4), ("saved", 8), ("saved", 16)]
    assert steps(disk / "ckpt") == [16] and ("pushed", 16, "remote") in events


def test_a_step_that_only_the_remote_has_is_removed_there(disk, remote, plain):
    fit(disk, remote=remote, epochs=3)
    assert steps(remote) == [8, 12]
    shutil.rmtree(disk)
    assert outcome(fit(disk, remote=remote)) == outcome(plain)
    assert 12 not in steps(remote)
    assert load(disk, remote=remote, path="pointers/epoch=1.ckpt")["epoch"] == 1


@pytest.mark.parametrize("last", [True, False, "link"])
def test_removal_frees_space_here_and_on_the_remote(disk, remote, plain, last):
    result = fit(disk, remote=remote, save_top_k=1, save_last=last, epochs=4)
    assert set(result["files"]) == {"epoch=3.ckpt", *["last.ckpt"] * bool(last)}
    for store in (disk / "ckpt", remote):
        assert steps(store) == [16]
        assert size_of(store) < 1.2 * plain["files"]["last.ckpt"]
    assert set(fit(disk, remote=remote, save_top_k=1, save_last=last, epochs=5)["files"]) == set(result["files"])


def test_ckpt_path_takes_last_or_a_pointer(disk, plain):
    fit(disk, epochs=3)
    assert outcome(fit(disk, resume="last")) == outcome(plain)
    rewound = fit(disk, resume="pointers/epoch=1.ckpt")
    assert (rewound["epochs"], rewound["weights"]) == ([2, 3, 4, 5], plain["weights"])


def test_resuming_into_another_dirpath(tmp_path, remote, plain):
    fit(tmp_path / "first", remote=remote, epochs=3)
    shutil.rmtree(tmp_path / "first")
    assert fit(tmp_path / "second", remote=remote)["weights"] == plain["weights"]
    assert not (tmp_path / "first").exists()


def test_a_restart_that_does_not_resume_is_refused(tmp_path, remote):
    fit(tmp_path / "first", remote=remote, epochs=2)
    before = casckpt.Store(remote).ls()
    for disk in ("first", "empty"):
        with pytest.raises(casckpt.CasckptError, match=r"did not resume.*io\.resume"):
            fit(tmp_path / disk, remote=remote, resume=None)
    assert casckpt.Store(remote).ls() == before


@pytest.mark.skipif(version_of("lightning") < (2, 6), reason="save_on_exception is newer")
def test_sigterm_with_save_on_exception_reaches_the_remote(disk, remote):
    stopped = fit(disk, remote=remote, term_at=9, save_on_exception=True)["stopped_at"]
    assert casckpt.Store(remote).info().step == stopped == 10


def test_hyper_parameters_are_data(disk):
    with pytest.raises(casckpt.CasckptError, match=r"save_hyperparameters\(ignore=\['act'\]\)"):
        fit(disk, activation=True, epochs=1)
    assert not fit(disk, odd=True, epochs=1)["warnings"]
    expected = {"shape": (64, 256), "size": "small", "root": "data", "layer": "torch.nn.modules.activation.GELU"}
    assert load(disk, path="pointers/last.ckpt")["hyper_parameters"] == expected


def test_a_hyper_parameter_that_is_no_data_does_not_cost_a_later_step(disk):
    with pytest.raises(casckpt.CasckptError, match=r"step 2 is saved, but.*ignore=\['act'\]"):
        warm.call("tests.integrations.lightning_jobs.gain_an_object_as_hyper_parameter", disk)
    assert steps(disk / "ckpt") == [2]


def test_a_removal_before_the_workers_start_costs_no_other_checkpoint(disk):
    warm.call("tests.integrations.lightning_jobs.remove_and_fork", disk)
    assert steps(disk / "ckpt") == [2, 3]


def test_a_copy_of_a_removed_pointer_never_loads_another_checkpoint(disk):
    fit(disk, epochs=1)
    shutil.copy(disk / "pointers/epoch=0.ckpt", disk / "copy.ckpt")
    assert load(disk, path="copy.ckpt")["epoch"] == 0
    fit(disk, epochs=4)
    with pytest.raises(casckpt.NotFoundError, match="was removed"):
        load(disk, path="copy.ckpt")


def test_an_ordinary_checkpoint_is_neither_written_over_nor_unpickled(disk):
    fit(disk, stored=False, epochs=1)
    with pytest.raises(casckpt.CasckptError, match=r"ordinary checkpoint .*another dirpath"):
        fit(disk)
    with pytest.raises(casckpt.CasckptError, match="not a casckpt pointer"):
        load(disk, path="pointers/last.ckpt")


def test_weights_alone_are_not_a_fresh_start(disk):
    fit(disk, epochs=1, save_weights_only=True)
    with pytest.raises(casckpt.NotFoundError, match="only weights"):
        fit(disk)


@pytest.mark.parametrize("last", [False, True])
def test_the_best_stays_when_the_save_that_replaces_it_fails(disk, remote, last):
    with pytest.raises(casckpt.CasckptError, match=r"step 1[26] was not saved"):
        fit(disk, remote=remote, save_top_k=1, save_last=last, epochs=4, full_at=11)
    assert 8 in steps(disk / "ckpt") and 8 in steps(remote)


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "there"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning")])
def test_either_package_is_enough(missing, there):
    script = f"""
        import sys
        sys.modules[{missing!r}] = None
        from casckpt.integrations.lightning import CasckptIO
        from {there} import Trainer
        io = CasckptIO("ckpt")
        assert Trainer(accelerator="cpu", logger=False, plugins=[io]).strategy.checkpoint_io is io
    """
    subprocess.run(command(script), check=True)


def test_two_ranks_resume_on_an_empty_disk(tmp_path, disk, remote):
    fit(disk, remote=remote, ranks=2, epochs=2)
    shutil.rmtree(disk)
    resumed, unbroken = (
        fit(disk, remote=remote, ranks=2, epochs=4),
        fit(tmp_path / "plain", stored=False, ranks=2, epochs=4),
    )
    assert outcome(resumed) == outcome(unbroken)
    assert steps(remote) == [8, 16]


@pytest.mark.skipif(not importlib.util.find_spec("galore_torch"), reason="needs galore-torch")
def test_a_projector_in_the_optimizer_and_a_function_in_the_scheduler(tmp_path):
    resumed, (_, weights) = warm.call("tests.integrations.lightning_jobs.fit_with_helpers", tmp_path)
    assert resumed == (True, weights)


def test_compact_rounds_the_moments_and_resumes(disk):
    fit(disk, epochs=2, precision="compact")
    resumed = fit(disk, epochs=3, precision="compact")
    assert resumed["epochs"][-1] == 2 and 0 not in resumed["epochs"] and not resumed["warnings"]
    rounded = [tensor.path for tensor in casckpt.Store(disk / "ckpt").show().tensors if tensor.rounded_to]
    moments = [f"{number}.{key}" for number in range(4) for key in ("exp_avg", "exp_avg_sq")]
    assert rounded == [f"checkpoint.optimizer_states.0.state.{moment}" for moment in moments]


def test_one_command_gives_an_ordinary_checkpoint(disk, plain):
    fit(disk, epochs=3)
    invoke("export", disk / "ckpt", "latest", disk / "plain.ckpt", "--format", "torch")
    resumed = fit(disk, stored=False, resume="plain.ckpt", dirpath="ordinary")
    assert resumed["epochs"][0] >= 2 and resumed["weights"] == plain["weights"]


@pytest.mark.parametrize(("own_handler", "exit_code"), [(False, 143), (True, None)])
def test_sigterm_is_no_success_unless_the_program_handles_it(disk, remote, own_handler, exit_code):
    assert fit(disk, remote=remote, term_at=9, own_handler=own_handler)["exit_code"] == exit_code
    assert casckpt.Store(remote).info().step == 8


def test_an_edited_rate_is_refused_and_applies_in_a_fork(tmp_path, disk, plain):
    fit(disk, epochs=2)
    with pytest.raises(casckpt.CasckptError, match=r"built with .*keep_hyperparameters=True.*=False"):
        fit(disk, rate=3e-2)
    forking = dict(name="fork", dirpath="forked", rate=3e-2)
    rates = fit(disk, resume="pointers/last.ckpt", epochs=4, **forking)["rates"] | fit(disk, **forking)["rates"]
    assert rates == pytest.approx({step: 3 * plain["rates"][step] for step in range(8, 24)})
    assert fit(disk, rate=3e-2, keep_hyperparameters=False, epochs=4)["rates"][9] == plain["rates"][9]
    assert fit(disk, rate=3e-2, keep_hyperparameters=True)["rates"][17] == pytest.approx(3 * plain["rates"][17])


def test_a_latest_step_with_nan_is_refused_and_an_earlier_pointer_goes_on(disk, plain):
    fit(disk, epochs=3, nan_at=9)
    for resume in (True, "last"):
        with pytest.raises(casckpt.CasckptError, match=r"step 12.*suspect.*casckpt rewind"):
            fit(disk, resume=resume)
    assert fit(disk, resume="pointers/epoch=1.ckpt")["weights"] == plain["weights"]


def test_the_save_before_a_requeue_returns_once_it_is_pushed(tmp_path, remote):
    assert warm.call("tests.integrations.lightning_jobs.save_before_requeue", tmp_path, remote=remote) == [3]

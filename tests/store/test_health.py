"""Steps whose tensors have gone bad: how they are found, and how the last healthy one outlives them."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from casckpt import CasckptError, Keep, NotFoundError, Publish, Remote, Run, Store
from tests.helpers.commands import invoke, report
from tests.helpers.runs import PATIENCE, flat, heard, noise, resumed, save_steps, stalled, state_at, steps_in
from tests.helpers.second_reader import SecondReader

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore:.*(suspect|SUSPECT)")]
NAN, INF = math.nan, math.inf


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def spoiled(values, value=NAN, at=-1):
    values = values.copy()
    values[at] = value
    return values


def bad_state(step):
    state = state_at(step)
    state["model"]["w"][5] = NAN
    return state


def train(path, good, bad, losses=None, **options):
    with Run(path, threads=1, **options) as run:
        run.resume(state_at(0))
        for step in (*good, *bad):
            run.save(step, (state_at if step in good else bad_state)(step), metrics=losses and {"loss": losses[step]})
            run.wait()


def verdicts(path, states, restarts=False, **options):
    """Why each state is suspect, when they are saved in turn."""
    numbered = list(enumerate(states, 1))
    for together in [[one] for one in numbered] if restarts else [numbered]:
        with Run(path, threads=1, **options) as run:
            for step, state in together:
                run.save(step, state)
    return [info.suspect for info in Store(path).ls()]


@pytest.mark.parametrize("value, saying", [(NAN, "holds NaN"), (INF, "holds inf"), (-INF, "holds inf")])
@pytest.mark.parametrize("dtype, size", [("f4", 3), (ml_dtypes.bfloat16, 1_100_000), (ml_dtypes.float8_e5m2, 999)])
def test_a_value_that_is_no_longer_finite_makes_a_step_suspect(local, dtype, size, value, saying):
    good = noise(0, size).astype(dtype)
    states = [{"a": {"w": w}, "b": noise(1)} for w in (good, spoiled(good, value), spoiled(good, value), good)]
    assert verdicts(local, states) == [None, f"'a.w' {saying}", f"'a.w' {saying}", None]
    reader = SecondReader(local)
    assert flat(reader.tree(reader.manifests("main")[1].body)) == flat(states[1])


def test_the_verdict_outlives_the_process_and_the_last_healthy_step(local):
    states = [{"w": w} for w in (noise(0), *[spoiled(noise(0), INF)] * 3)]
    assert verdicts(local, states, restarts=True, keep=Keep(1, healthy=False)) == ["'w' holds inf"]


def test_a_chunk_that_another_run_stored_is_searched_too(local):
    bad = spoiled(noise(0))
    with Run(local, "other") as run:
        run.save(1, {"w": bad})
    assert verdicts(local, [{"w": noise(0)}, {"w": bad}])[:2] == [None, "'w' holds NaN"]


MASK = np.triu(np.full((9, 9), -INF, "f4"), 1)
BIASES = MASK + noise(0, 9)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        pytest.param([MASK, MASK.T], id="mask"),
        pytest.param([None, MASK], id="new mask"),
        pytest.param([np.zeros((9, 9), "f4"), MASK, MASK + 1], id="mask that was open"),
        pytest.param([None, BIASES, BIASES * 2], id="new biases under a mask"),
        pytest.param([np.array(1.0), np.array(INF), np.array([-INF])], id="best so far"),
        pytest.param([1.0, INF, NAN], id="plain number"),
        pytest.param([[np.float32(1)] * 5000, [np.float32(NAN)] * 5000], id="log"),
        pytest.param([np.full(50, NAN), spoiled(np.full(50, NAN), 1)], id="placeholder"),
        pytest.param([noise(0), noise(0, 0)], id="queue"),
        pytest.param([np.zeros(50, "i4"), np.full(50, -1, "i4")], id="integers"),
    ],
)
def test_what_is_meant_to_be_so_is_no_alarm(local, values, restarts):
    with heard() as said:
        found = verdicts(local, [{"w": noise(at), "x": value} for at, value in enumerate(values)], restarts)
    assert not any(found) and not said()


def test_a_usual_inf_does_not_excuse_nan_or_another_tensor(local):
    states = [{"x": BIASES, "w": noise(0)}, {"x": spoiled(BIASES)}, {"x": BIASES, "w": spoiled(noise(0))}]
    assert verdicts(local, [*states, states[0]]) == [None, "'x' holds NaN", "'w' holds NaN", None]


def test_a_model_with_nan_is_suspect_from_its_first_step(local):
    assert verdicts(local, [bad_state(1), bad_state(2)]) == ["'model.w' holds NaN"] * 2
    with pytest.raises(NotFoundError, match=r"no healthy step.*model\.w"):
        Store(local).info("healthy")


def test_parameters_that_become_empty_are_suspect(local):
    full, empty = ({"model": {"a": noise(0, size), "b": noise(1, size), "c": noise(2, 0)}} for size in (50, 0))
    problem = "'model.a' has become empty, and 1 more tensor has gone bad"
    assert verdicts(local, [full, full, empty, empty, full], restarts=True) == [None, None, problem, problem, None]


@pytest.mark.parametrize("precision", ["compact", {"optimizer": "bf16"}], ids=str)
def test_rounding_hides_no_nan(local, precision):
    states = [
        {"optimizer": {"state": {0: {"exp_avg": moment}}, "param_groups": [{"betas": (0.9, 0.99)}]}}
        for moment in (noise(0), spoiled(noise(0)))
    ]
    assert verdicts(local, states, precision=precision) == [None, "'optimizer.state.0.exp_avg' holds NaN"]
    assert Store(local).info().precision


def test_there_is_one_warning_until_the_run_recovers(local):
    with heard() as said:
        verdicts(local, [state_at(1), bad_state(2), bad_state(3), state_at(4), bad_state(5)])
    first, second = said().splitlines()
    assert "step 2" in first and "'model.w' holds NaN" in first and "'healthy'" in first and "step 5" in second


@pytest.mark.parametrize(
    "keep, kept",
    [
        (Keep(3), [3, 6, 7]),
        (Keep(2), [3, 7]),
        (Keep(1), [3, 7]),
        (Keep(every=2), [2, 3, 4, 6, 7]),
        (Keep(max_size=1), [3, 7]),
        (Keep(2, healthy=False), [6, 7]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*more than max_size")
def test_the_last_healthy_step_stays_here_and_on_a_remote(local, folder_url, keep, kept):
    train(local, [1, 2, 3], [4, 5, 6, 7], keep=keep, remotes=[folder_url])
    assert steps_in(local) == steps_in(folder_url) == kept


def test_it_stays_when_another_machine_goes_on_from_a_suspect_step(local, tmp_path, folder_url):
    options = {"keep": Keep(2), "remotes": [folder_url]}
    train(local, [1, 2], [3], **options)
    with pytest.raises(CasckptError, match=r"step 3, .* 'model.w' holds NaN.*'healthy'"):
        resumed(tmp_path / "second", **options)
    with Run(tmp_path / "second", **options) as run:
        run.resume(state_at(0), 3)
        for step in (4, 5):
            run.save(step, bad_state(step))
    assert steps_in(folder_url) == [2, 5]
    with heard() as said:
        assert resumed(tmp_path / "third", "healthy", **options) == 2
    assert not said()


@pytest.mark.parametrize("reduction", [{}, {"only": "optimizer"}, {"precision": {"model": "bf16"}}], ids=str)
def test_a_remote_gets_the_last_healthy_step_whatever_its_cadence(local, folder_url, reduction):
    remote = Remote(folder_url, every=4, keep=Keep(2), **reduction)
    train(local, range(1, 7), range(7, 14), keep=Keep(1, healthy=False), remotes=[remote])
    assert [(info.step, bool(info.suspect)) for info in Store(folder_url).ls()] == [(6, False), (13, True)]


def test_a_slow_remote_does_not_skip_the_last_healthy_step(local, folder_url, monkeypatch):
    with Run(local, keep=Keep(2), remotes=[folder_url]) as run, stalled(monkeypatch, folder_url) as waiting:
        run.save(1, state_at(1))
        assert waiting.wait(PATIENCE)
        for step in range(2, 8):
            run.save(step, state_at(step) if step < 4 else bad_state(step))
        run.steps()
    assert steps_in(folder_url) == [3, 7]


@pytest.mark.parametrize("every", [None, 2])
def test_a_suspect_step_is_never_published(local, tmp_path, every):
    train(local, [1, 2, 3], [4, 5], keep=Keep(2), remotes=[Publish(tmp_path / "out", every=every)])
    assert json.loads((tmp_path / "out/casckpt.json").read_text())["step"] == 3
    assert flat(load_file(tmp_path / "out/model.safetensors")) == flat(state_at(3)["model"])


def test_a_suspect_step_is_not_best_but_is_kept_for_its_value(local):
    train(local, [1, 2], [3, 4, 5], losses={1: 2, 2: 3, 3: 1, 4: 5, 5: NAN}, keep=Keep(best="loss"))
    assert steps_in(local) == [1, 2, 3, 5]
    assert Store(local).info("best").step == SecondReader(local).best("main") == 1


def test_saving_a_step_again_with_nan_does_not_replace_it(local):
    train(local, [1], [])
    train(local, [], [1], keep=Keep(2))
    assert Store(local).info(1).suspect and resumed(local, "healthy") == 1


def test_rewinding_to_healthy_sticks(local):
    train(local, [1, 2], [3, 4], keep=Keep(3))
    assert "suspect" in invoke("rewind", local, 3).stdout
    invoke("rewind", local, "healthy")
    with heard() as said:
        assert resumed(local) == 2
        train(local, [3, 4], [], keep=Keep(3))
    assert not said() and [(info.step, info.suspect) for info in Store(local).ls()] == [(2, None), (3, None), (4, None)]


def test_a_false_alarm_can_be_accepted_and_hides_no_later_one(local):
    log = spoiled(noise(0))
    assert verdicts(local, [{"log": noise(0), "w": noise(1)}, {"log": log, "w": noise(2)}])[1]
    assert report("rewind", local, "latest")["suspect"] is None
    with Run(local) as run:
        run.save(3, {"log": log, "w": noise(3)})
        run.save(4, {"log": log, "w": log})
    assert [info.suspect for info in Store(local).ls()] == [None, None, None, "'w' holds NaN"]


def test_latest_counts_back_along_the_line(local):
    save_steps(local, [10, 20, 30, 40])
    invoke("rewind", local, 20)
    save_steps(local, [25])
    store = Store(local)
    refs = ("latest~0", "latest~", " Latest ~ 1", "main:latest~2", "HEALTHY")
    assert [store.info(ref).step for ref in refs] == [25, 20, 20, 10, 25]
    assert resumed(local, "latest~2") == 10
    with pytest.raises(NotFoundError, match="10, 20, 25"):
        store.info("latest~3")


def test_neither_ref_picks_a_side_in_a_run_that_has_diverged(local, tmp_path):
    for path in (local, tmp_path / "other"):
        save_steps(path, [1, 2])
    with pytest.warns(match="diverged"):
        Store(local).pull(tmp_path / "other")
    for ref in ("healthy", "latest~1"):
        with pytest.raises(CasckptError, match="diverged"):
            Store(local).info(ref)


def test_the_commands_show_a_suspect_step(local):
    train(local, [1, 2], [3, 4])
    rows = invoke("ls", local).stdout.splitlines()[2:6]
    assert [row.endswith("suspect") for row in rows] == [False, False, True, True]
    assert "'model.w' holds NaN" in invoke("show", local).stdout
    assert "Checked 4 steps: stored as saved, but the latest is suspect." in invoke("verify", local).stdout
    assert not Store(local).verify().damaged
    for flags, removed in (([], [1, 3]), (["--no-keep-healthy"], [1, 2])):
        going = report("gc", local, "--keep-last", 2, "--dry-run", *flags)["removed"]
        assert [info["step"] for info in going] == removed
    with pytest.raises(ValueError, match="True or False"):
        Keep(2, healthy=3)


def test_tensors_inside_files_are_examined(local, tmp_path):
    for step, w in enumerate([noise(1), noise(2), spoiled(noise(3), INF), spoiled(noise(4))], 1):
        (folder := tmp_path / "out" / f"checkpoint-{step}").mkdir(parents=True)
        save_file({"w": w, "biases": BIASES}, folder / "model.safetensors")
        Store(tmp_path / "saved").save(folder)
    assert [info.suspect for info in Store(tmp_path / "saved").ls()] == [
        *(None, None),
        *("'model.safetensors:w' holds inf", "'model.safetensors:w' holds NaN"),
    ]
    invoke("watch", tmp_path / "out", local, "--once", "--keep-last", 2)
    assert steps_in(local) == [2, 4] and "checkpoint-4/model.safetensors:w" in Store(local).info().suspect


def test_an_estimate_says_nothing_of_health(tmp_path):
    save_file(bad_state(1)["model"], tmp_path / "model.safetensors")
    with heard() as said:
        Store.estimate(tmp_path / "model.safetensors")
    assert not said()


def test_the_export_of_a_suspect_latest_is_refused(local, tmp_path):
    train(local, good=[1], bad=[2])
    assert "step 2, the latest of run 'main', is suspect" in invoke("export", local, "latest", tmp_path, code=1).stderr
    assert invoke("export", local, "healthy", tmp_path / "good").stderr == ""

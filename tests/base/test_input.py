"""What users really type works, or gets a clear error."""

import unicodedata
from datetime import timedelta

import numpy as np
import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._base.units import parse_duration
from tests.helpers.runs import files_in, resumed, save_steps, state_at, steps_in

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]

NAMES = [
    "my run",
    "Été 日本",
    "a/b",
    "../../up",
    "..",
    "\x1b[31mred",
    "a\nb",
    "A",
    "a",
    "lr=3e-4",
    "%2F\\",
    "caf\udce9",
]


def refused(attempt, match):
    with pytest.raises(CasckptError, match=match) as caught:
        attempt()
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 400


def test_sizes():
    for given in ("18 GB", "18gb", " 18G ", "18000 MB", "18\N{NO-BREAK SPACE}GB", 18e9, "18e9", "18_000_000_000"):
        assert Keep(max_size=given).max_size == 18 * 10**9
    assert Keep(max_size="1.5 GiB").max_size == Keep(max_size="1536Mi").max_size == 3 << 29
    refused(lambda: Keep(max_size="1,5 GB"), "comma")
    for given in ("lots", "", "-1 GB", "18 GBs", "1e999", "5" + " " * 200 + "GB", "9" * 10**6, True, 0.5, [1]):
        refused(lambda given=given: Keep(max_size=given), "max_size")


def test_durations(tmp_path):
    for given in ("90m", "1.5h", "1h30m", " 1 Hour 30 min ", "1h, 30m", "01:30:00", 5400, timedelta(hours=1.5)):
        assert parse_duration(given, "time_limit") == 5400
    assert parse_duration("2-01:00:00", "time_limit") == 49 * 3600
    for given in ("9", "1:30", "1h30", "1,5h", "soon", "", "0s", "-5m", -1, float("nan"), 10**400, True, "1" * 10**6):
        refused(lambda given=given: Run(tmp_path, time_limit=given), "time_limit must be a duration")


def test_cadences(tmp_path):
    for given in (100, 1e2, np.int32(100), "100 steps", "100 Step"):
        with Run(tmp_path, every=given) as run:
            assert [step for step in range(1, 201) if run.due(step)] == [100, 200]
    refused(lambda: Run(tmp_path, every="100"), "steps or seconds")
    for given in (0, -1, 0.5, True, "1 epoch"):
        refused(lambda given=given: Remote(tmp_path, every=given), "every")


def test_dtypes(tmp_path):
    for step, given in enumerate(["BF16", " bfloat16", "torch.bfloat16", "FP16", "half", np.float16]):
        with Run(tmp_path, precision={"optimizer": given}) as run:
            run.save(step, state_at(step))
            assert run.info().precision == {"optimizer": "bfloat16" if step < 3 else "float16"}
    for given in ("bf16", {"optimizer": "int8"}, {"optimizer": "fp8"}, {"optimizer": 16}, {"": "bf16"}):
        refused(lambda given=given: Run(tmp_path, precision=given), "bf16|fp8|path")


def test_any_text_names_a_run_or_a_tag_and_stays_inside_the_store(tmp_path):
    store, remote = tmp_path / "deep" / "my störe", tmp_path / "deep" / "rem ote"
    for step, name in enumerate(NAMES, 1):
        with Run(store, name, remotes=[remote]) as run:
            run.save(step, state_at(step), tags=name, metrics={name: 1})
    assert sorted(Store(remote).runs()) == sorted(NAMES)
    assert all(store in path.parents or remote in path.parents for path in files_in(tmp_path))
    for step, name in enumerate(NAMES, 1):
        typed = unicodedata.normalize("NFD", f" {name}:{name} ")
        assert resumed(tmp_path / "other", typed, name="fork", remotes=[remote]) == step
        refused(lambda name=name: Store(remote).info(f"{name}:no {name}"), "no tag")


def test_odd_names_reach_every_backend(tmp_path, remote_url):
    name = "../Été 1:\x1b[2J"
    save_steps(tmp_path / "a", [1], name=name, remotes=[f"{remote_url}/é x/"])
    assert resumed(tmp_path / "b", f"{name}:1", remotes=[f"{remote_url}/é x"]) == 1


def test_a_config_key_cannot_drive_the_terminal(tmp_path):
    save_steps(tmp_path, [1], config={"\x1b[2J": 1})
    with pytest.raises(CasckptError, match="1 -> 2") as caught:
        resumed(tmp_path, config={"\x1b[2J": 2})
    assert "\x1b" not in str(caught.value)


def test_bad_arguments_to_run_are_refused_before_anything_is_written(tmp_path):
    store = tmp_path / "store"
    for options, match in [
        ({"name": " "}, "name"),
        ({"name": "x" * 10**6}, "80 bytes"),
        ({"keep": 2}, r"Keep\(last=2\)"),
        ({"remotes": [store]}, "own store"),
        ({"remotes": [None]}, "not a location"),
        ({"remotes": [tmp_path / "r", Remote(f"{tmp_path}/r/", only="model")]}, "twice"),
    ]:
        refused(lambda options=options: Run(store, **options), match)
    refused(lambda: Remote(tmp_path, keep="all"), "Keep")
    refused(lambda: Remote(tmp_path, only=[]), "path")
    refused(lambda: Keep(best=True), "names a metric")
    refused(lambda: Keep(best="loss", best_mode="lowest"), "'min' or 'max'")
    refused(lambda: Keep(last=2, top=3), "needs best")
    assert not store.exists()


def test_bad_arguments_to_save_are_refused_and_the_run_goes_on(tmp_path):
    with Run(tmp_path) as run:
        for step in (-1, 1.5, "1", None, True, 2**63):
            refused(lambda step=step: run.save(step, {}), "step")
        refused(lambda: run.save(state_at(1, 10**5), 1), "step")
        for tag in ("best", "Latest", "12", "a:b", "", 3, "x" * 10**6):
            refused(lambda tag=tag: run.save(1, {}, tags=[tag]), "tag")
        for metrics in (0.5, {"loss": "low"}, {"loss": np.ones(2)}, {1: 1}, {"loss": 10**400}):
            refused(lambda metrics=metrics: run.save(1, {}, metrics=metrics), "metric")
        refused(lambda: run.save(1, {}, files={"x": tmp_path / "absent"}), "absent")
        run.save(np.int64(1), state_at(1), metrics={"a": np.float32(0.5), "b": np.ones(1), "c": None}, tags=None)
        assert run.info().metrics == {"a": 0.5, "b": 1}
        for ref in (-1, "-1", None, "", "x" * 10**6):
            refused(lambda ref=ref: run.load(ref), "step")
    refused(lambda: run.save(2, {}), "closed")
    assert steps_in(tmp_path) == [1]

"""A run's config holds across saves and restarts that give none."""

import pytest

from casckpt import CasckptError, Keep, Run
from tests.helpers.commands import invoke
from tests.helpers.runs import resumed, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.mark.parametrize("between", ["a run that did not resume", "a run that resumed in part", "rewind"])
def test_a_config_still_counts_after_any_save_without_one(tmp_path, between):
    save_steps(tmp_path, [1, 2], config={"lr": 0.1})
    if between == "rewind":
        invoke("rewind", tmp_path, 1)
    else:
        with Run(tmp_path, keep=Keep(last=1)) as run:
            if between == "a run that resumed in part":
                run.resume(state_at(0), only="model")
            run.save(3, state_at(3))
    with pytest.raises(CasckptError, match=r"lr.*0\.1"):
        resumed(tmp_path, config={"lr": 0.2})


@pytest.mark.parametrize("keep", [None, Keep(last=1)], ids=["all kept", "rotated"])
@pytest.mark.parametrize("disk", ["local", "another machine"])
def test_a_config_still_counts_after_a_restart_without_one(tmp_path, keep, disk):
    options = {"keep": keep, "remotes": [tmp_path / "remote"]}
    save_steps(tmp_path / "local", [1], config={"lr": 0.1}, **options)
    save_steps(tmp_path / "local", [2], **options)
    with pytest.raises(CasckptError, match=r"lr.*0\.1"):
        resumed(tmp_path / disk, config={"lr": 0.2}, **options)
    assert resumed(tmp_path / disk, config={"lr": 0.1}, **options) == 2


@pytest.mark.parametrize(
    ("saved", "given"),
    [({"x": []}, {}), ({}, {"x": []}), ({"x": {}, "y": 1}, {"y": 1}), ({"y": {"x": ()}}, {"y": {}})],
    ids=str,
)
def test_an_empty_container_in_a_config_differs_from_no_field(tmp_path, saved, given):
    save_steps(tmp_path, [1], config=saved)
    with pytest.raises(CasckptError, match="config"):
        resumed(tmp_path, config=given)
    assert resumed(tmp_path, config=saved) == 1

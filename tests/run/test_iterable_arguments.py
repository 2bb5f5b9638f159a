"""Arguments that list names may be any iterable."""

import pytest

from casckpt import Remote, Run, Store
from tests.helpers.runs import flat, save_steps, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


def test_resume_takes_generators_like_lists(tmp_path):
    save_steps(tmp_path, [1], config={"lr": 0.1})
    state = state_at(0)
    with Run(tmp_path, config={"lr": 0.2}) as run:
        assert run.resume(state, only=(name for name in ["model"]), allow_changes=(name for name in ["lr"])) == 1
    assert flat(state) == flat(state_at(0) | {"model": state_at(1)["model"]})


def test_a_remote_takes_a_generator_like_a_list(tmp_path):
    save_steps(tmp_path / "local", [1], remotes=[Remote(tmp_path / "remote", only=(name for name in ["model"]))])
    loaded = Store(tmp_path / "remote").load(only=(name for name in ["model"]))
    assert flat(loaded) == flat({"model": state_at(1)["model"]})


def test_export_takes_a_generator_like_a_list(tmp_path):
    save_steps(tmp_path / "store", [1])
    assert Store(tmp_path / "store").export(1, tmp_path / "out", only=(name for name in ["model"])).tensors == 1

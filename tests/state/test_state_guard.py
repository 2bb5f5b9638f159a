"""Saves that would drop an entry of the state, or store an access token."""

import numpy as np
import pytest

from casckpt import CasckptError, Keep, Run, Store

TOKEN = "hf_" + "a1B2" * 9


@pytest.fixture
def with_ema(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, {"model": np.ones(2), "ema": np.full(2, 0.5)})
    return tmp_path


def test_a_save_that_would_drop_an_entry_is_refused_until_it_is_there(with_ema):
    state = {"model": np.zeros(2)}
    with Run(with_ema, keep=Keep(last=1)) as run:
        assert run.resume(state) == 1
        for step in (2, 3):
            with pytest.raises(CasckptError, match=r"has 'ema'.*only="):
                run.save(step, state)
        assert run.steps() == [1]
        run.save(4, state | run.load(only="ema"))
    assert Store(with_ema).load(4)["ema"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("name", "options"), [("main", {"only": "model"}), ("fork", {"ref": "main:1"})])
def test_an_entry_is_given_up_by_only_or_by_a_fork(with_ema, name, options):
    state = {"model": np.zeros(2)}
    with Run(with_ema, name) as run:
        run.save(run.resume(state, **options) + 1, state)
        assert list(run.load()) == ["model"]


def test_an_entry_that_was_restored_may_be_removed(with_ema):
    state = {"model": None, "ema": None}
    with Run(with_ema) as run:
        run.resume(state)
        del state["ema"]
        run.save(2, state)
        assert list(run.load()) == ["model"]


def test_asking_for_an_entry_that_the_state_lacks_is_refused(with_ema):
    state = {"model": np.zeros(2)}
    with Run(with_ema) as run, pytest.raises(CasckptError, match="ema is named in only"):
        run.resume(state, only=["model", "ema"])
    with pytest.raises(CasckptError, match="nothing to load into"):
        Store(with_ema).load_into({})
    assert not state["model"].any()
    Store(with_ema).load_into(state, only="*")
    assert state["model"].all()


@pytest.mark.parametrize("value", [f"Bearer {TOKEN}", {TOKEN: 1}, {TOKEN}, ["text"] * 1100 + [TOKEN]], ids=type)
def test_a_token_is_refused_at_the_first_save(tmp_path, value):
    with Run(tmp_path) as run:
        with pytest.raises(CasckptError, match=r"state\['notes'\].*access token") as raised:
            run.save(1, {"notes": value})
        assert run.steps() == [] and TOKEN not in str(raised.value)


def test_text_that_only_looks_like_a_secret_is_untouched(tmp_path):
    state = {"name": "rlhf_" + "0123456789abcdef0123" * 2, "note": "signature=mine", "special": "<token>"}
    with Run(tmp_path) as run:
        run.save(1, state)
        assert run.load() == state


def test_a_token_that_turns_up_later_costs_only_its_string(tmp_path):
    with pytest.raises(CasckptError, match=r"step 2 is saved, but without state\['log'\]\[1\].*token"):  # noqa: SIM117
        with Run(tmp_path) as run:
            run.save(1, {"model": np.zeros(2), "log": ["started"]})
            run.save(2, {"model": np.ones(2), "log": ["started", f"logged in with {TOKEN}"]})
    loaded = Store(tmp_path).load(2)
    assert loaded["model"].all() and loaded["log"] == ["started", None]


def test_a_string_that_was_stored_masked_stays_the_scripts(tmp_path):
    with Run(tmp_path) as run:
        run.save(1, {"header": "Bearer <token>", "name": "rl<token>", "other": "with <token> inside"})
        state = {"header": f"Bearer {TOKEN}", "name": "rlhf_" + "0" * 40, "other": "anything"}
        expected = state | {"other": "with <token> inside"}
        run.resume(state)
    assert state == expected

"""A refusal to drop an entry, or to store a token, reaches every rank."""

import signal

import pytest

from casckpt import CasckptError, Run
from tests.helpers.launching import has_step, launch

TOKEN = "hf_" + "a1B2" * 9


def save_and_resume(rank, folder):
    def own():
        return {f"stage {rank}": [rank], "log": "started"}

    with Run(folder) as run:
        run.save(1, own() | ({"ema": 0.5} if rank else {}))
    with Run(folder) as run:
        run.resume(own())
        with pytest.raises(CasckptError, match="has 'ema', which"):
            run.save(2, own())
        # Another rank's entries are not missed.
        state = own() | ({"ema": 0.5} if rank else {})
        run.save(2, state)
        with pytest.raises(CasckptError, match="step 3 is saved, but without"):
            run.save(3, state | {"log": TOKEN if rank else "fine"})
        run.wait()
        assert run.load(3)["log"] == ["fine", None]


def test_every_rank_is_refused(tmp_path):
    launch(2, save_and_resume, tmp_path)


def save_once_and_last(rank, folder):
    state = {"log": TOKEN if rank else "fine"}
    with Run(folder / "ckpt", remotes=[folder / "remote"], every=100) as run:
        with pytest.raises(CasckptError, match=r"cannot save state\['log'\].*token"):
            run.save(1, state)
        if not rank:
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(CasckptError, match="step 2 is saved, but without"):
            run.save(2, state)
        # Once a rank has failed, its launcher kills the one that pushes.
        assert has_step(folder / "remote", 2) and not has_step(folder / "ckpt", 1)


def test_a_last_save_is_pushed_before_any_rank_is_refused_even_if_it_is_the_first(tmp_path):
    launch(2, save_once_and_last, tmp_path, exits=[143, 143])

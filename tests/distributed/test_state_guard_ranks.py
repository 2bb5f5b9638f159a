"""A refusal to drop an entry, or to store a token, reaches every rank."""

import pytest

from casckpt import CasckptError, Run
from tests.helpers.launching import launch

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

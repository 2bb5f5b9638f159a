"""What one node can tell of a step with tables, and what it keeps of it after rot."""

import pytest
import torch

from casckpt import Keep, PerRank, Run, Store
from tests.distributed.test_tables import has_roots, with_tables
from tests.helpers.launching import assert_same, launch
from tests.helpers.nodes import noisy, sharded
from tests.reliability.test_rot import rot


def gain_tensors_with_inf(rank, folder):
    """Each rank is a node, so the first has only one of the two tables that show the step's structure."""
    first = sharded(noisy(1)) | {"own": PerRank({f"of {rank}": torch.ones(9)})}
    bias = sharded({"bias": torch.full((12, 1000), float("inf"))})
    gone_bad = {"own": PerRank({f"of {rank}": torch.full((9,), float("inf") if rank else 1.0)})}
    with Run(folder / f"node{rank}", remotes=[folder / "remote"], config={"rate": 3}) as run:
        for step, state in enumerate([first, first | bias, first | bias | gone_bad], 1):
            run.save(step, state)
            run.wait()


def test_a_node_describes_its_steps_and_knows_which_tensors_are_new(tmp_path):
    launch(2, with_tables, gain_tensors_with_inf, tmp_path)
    assert has_roots(tmp_path / "node0") and Store(tmp_path / "node1").info().step == 3
    infos = [Store(tmp_path / "node0").info(step) for step in (1, 2, 3)]
    assert [info.suspect for info in infos] == [None, None, "'own.of 1' holds inf"]
    assert infos[0].config == {"rate": 3}


def save_a_root(rank, folder):
    with Run(folder) as run:
        run.save(1, sharded(noisy(1)))


@pytest.mark.filterwarnings("ignore:some stored bytes")
@pytest.mark.parametrize("kind", ["chunk", "index"])
def test_a_root_keeps_the_good_copy_that_another_run_has_stored(tmp_path, kind):
    launch(2, with_tables, save_a_root, tmp_path / "store")
    shards = {name: list(tensor.chunk(2)) for name, tensor in noisy(1).items()}
    rot(tmp_path / "store", shards["w0"][1].numpy(), kind)
    with Run(tmp_path / "store", "other", keep=Keep(last=1)) as run:
        for step, state in enumerate([shards, {"x": 1}, {"x": 2}]):
            run.save(step, state)
            run.wait()
    assert_same(Store(tmp_path / "store").load(run="main"), noisy(1))
    # An index takes its whole pack along, and nobody has stored that rank's generators again.
    lost = [damage.tensors for damage in Store(tmp_path / "store").verify().damaged]
    assert lost == ([("the random number generators",)] if kind == "index" else [])

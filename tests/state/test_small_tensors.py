"""States that consist of very many small tensors."""

import numpy as np

from casckpt import Run, Store


def test_deltas_go_on_after_many_small_tensors_for_which_none_paid(tmp_path):
    rng = np.random.default_rng(0)
    slow = {f"w{number}": rng.standard_normal(1024, np.float32) for number in range(200)}
    with Run(tmp_path, threads=1) as run:
        for step in (1, 2):
            fast = {f"m{number}": rng.standard_normal(256, np.float32) for number in range(200)}
            for weights in slow.values():
                weights[step] += 1
            run.save(step, {"fast": fast, "slow": slow})
    store = Store(tmp_path)
    assert store.info(2).added_size < 200 * 1024 + 200 * 4096 // 5
    loaded = store.load(2)
    assert all(np.array_equal(loaded["slow"][name], weights) for name, weights in slow.items())
    assert all(np.array_equal(loaded["fast"][name], moment) for name, moment in fast.items())

"""The script's own containers and numpy arrays get the restored values, since its variables still refer to them."""

import argparse
import collections
import copy
import dataclasses

import numpy as np
import pytest

from casckpt import CasckptError, PerRank, Run, Store
from casckpt._state import memory

MANY = 1100
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Progress:
    epoch: int
    losses: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    inside: object


def save(folder, state):
    with Run(folder) as run:
        run.save(1, state)


def resume(folder, state):
    with Run(folder) as run:
        run.resume(state)
    return state


def load_into(folder, state):
    Store(folder).load_into(state)
    return state


def containers(n):
    return {
        "list": list(range(n)),
        "dict": {f"key {index}": index for index in reversed(range(n))},
        "set": set(range(n)),
        "deque": collections.deque(range(n), maxlen=MANY),
        "bytearray": bytearray(b"ab" * n),
        "Counter": collections.Counter({index: 2 for index in range(n)}),
        "defaultdict": collections.defaultdict(list, {index: [index] for index in range(n)}),
        "OrderedDict": collections.OrderedDict((index, 0.5) for index in range(n)),
        "UserList": collections.UserList(range(n)),
        "Namespace": argparse.Namespace(epoch=n),
        "dataclass": Progress(n, [0.5] * n),
        "array": np.full((2, 3), float(n)),
        "0-d array": np.array(n),
    }


def test_a_history_goes_on_over_restarts(tmp_path):
    for _ in range(3):
        history = []
        state = {"history": history}
        with Run(tmp_path) as run:
            step = run.resume(state) + 1
            history.append(step)
            run.save(step, state)
    assert Store(tmp_path).load() == {"history": [1, 2, 3]}


@pytest.mark.parametrize("restore", [resume, load_into])
@pytest.mark.parametrize(("before", "after"), [(0, 3), (1, 3), (0, MANY), (2, MANY)])
def test_every_mutable_container_is_refilled_at_any_depth(tmp_path, restore, before, after):
    def nest(groups):
        top, *rest = groups
        return top | {"deep": ([rest[0]], Pair(Frozen(rest[1]), PerRank(rest[2])))}

    save(tmp_path, nest([containers(after) for _ in range(4)]))
    groups = [containers(before) for _ in range(4)]
    held = [dict(group) for group in groups]
    state = restore(tmp_path, nest(groups))
    assert [repr(group) for group in held] == [repr(containers(after))] * 4
    for own, group in zip(held, [state, *groups[1:]], strict=True):
        assert all(group[name] is value for name, value in own.items())
    assert state["deep"][0][0] is groups[1] and state["deep"][1].first.inside is groups[2]


def test_the_items_of_a_packed_container_are_refilled(tmp_path):
    def build(n):
        grid, zeros = np.full((MANY, 2), float(n)), np.zeros(2)
        repeated = [np.full(2, float(index)) for index in range(MANY)] if n else [zeros] * MANY
        lists, records = {index: [n] * n for index in range(MANY)}, [Progress(n, [n]) for _ in range(MANY)]
        return grid, zeros, {"rows": list(grid), "lists": lists, "records": records, "repeated": repeated}

    saved, (grid, zeros, state) = build(2)[2], build(0)
    save(tmp_path, saved)
    one, record = state["lists"][7], state["records"][7]
    assert repr(resume(tmp_path, state)) == repr(saved)
    assert (grid == 2).all() and not zeros.any()
    assert state["lists"][7] is one and state["records"][7] is record


def test_nothing_is_refilled_unless_all_checks_pass(tmp_path):
    save(tmp_path, containers(3) | {"weights": np.ones(3)})
    state = containers(1) | {"weights": np.ones(4)}
    before = copy.deepcopy(state)
    with pytest.raises(CasckptError, match="weights has shape"):
        resume(tmp_path, state)
    assert repr(state) == repr(before)


@pytest.mark.parametrize("make", [lambda n: [n] * n, lambda n: np.full(2, n)], ids=["list", "array"])
def test_one_object_under_two_keys(tmp_path, make):
    tied, own = make(1), make(0)
    save(tmp_path / "apart", {"a": make(1), "b": make(2)})
    with pytest.raises(CasckptError, match=r"b is the same \w+ as a, but they differ"):
        resume(tmp_path / "apart", {"a": own, "b": own})
    assert np.array_equal(own, make(0))
    save(tmp_path / "tied", {"a": tied, "b": tied})
    state = resume(tmp_path / "tied", {"a": own, "b": own})
    assert state["a"] is state["b"] is own and np.array_equal(own, tied)


def test_a_placeholder_that_is_repeated_in_a_sequence_is_replaced(tmp_path):
    saved = {"frames": collections.deque(np.full(2, n) for n in (1, 2)), "logs": [[1], [2]], "frame": np.full(2, 3)}
    save(tmp_path, saved)
    frame, empty = np.full(2, 0), []
    state = resume(tmp_path, {"frames": collections.deque([frame] * 2), "logs": [empty] * 2, "frame": frame})
    assert repr(state) == repr(saved) and state["frame"] is frame and not empty


def views(flat):
    read_only = flat[1:4]
    read_only.flags.writeable = False
    return {"read-only": read_only, "flat": flat, "even": flat[::2], "backwards": flat[::-1]}


@pytest.mark.parametrize("free", [None, 10_000], ids=["read once", "short of memory"])
def test_arrays_that_share_memory_still_do(tmp_path, monkeypatch, free):
    save(tmp_path, views(np.arange(1000.0)))
    if free:
        monkeypatch.setattr(memory, "free_memory", lambda: free)
    flat = np.zeros(1000)
    state = resume(tmp_path, views(flat))
    flat += 1
    np.testing.assert_equal(state, views(np.arange(1000.0) + 1))


def test_arrays_that_share_memory_only_in_the_script_are_refused(tmp_path):
    save(tmp_path, {"history": [1], "flat": np.ones(6), "head": np.full(2, 2.0)})
    flat, history = np.zeros(6), []
    with pytest.raises(CasckptError, match=r"(?s)nothing was restored.*shares memory with"):
        resume(tmp_path, {"history": history, "flat": flat, "head": flat[:2]})
    assert not flat.any() and not history


def test_arrays_that_cannot_be_written(tmp_path):
    save(tmp_path, {"array": np.arange(3.0)})
    constant = np.zeros(3)
    constant.flags.writeable = False
    for template in (constant, np.broadcast_to(np.zeros(1), 3), np.empty(0)):
        assert resume(tmp_path, {"array": template})["array"].tolist() == [0, 1, 2] and not template.any()
    # Replacing it would cut it off from the array that the script changes.
    with pytest.raises(CasckptError, match="read-only view"):
        resume(tmp_path, {"array": views(np.zeros(6))["read-only"]})


def test_a_memory_map_is_written_through(tmp_path):
    save(tmp_path / "store", {"buffer": np.arange(4.0)})
    buffer = np.memmap(tmp_path / "buffer", np.float64, "w+", shape=4)
    assert resume(tmp_path / "store", {"buffer": buffer})["buffer"] is buffer
    assert buffer.tolist() == [0, 1, 2, 3]

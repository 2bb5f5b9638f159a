"""A script's own classes: helper objects, records and containers, and what a first save refuses of them."""

import argparse
import collections
import dataclasses
import enum
import math
import random
import threading
import types

import numpy as np
import pytest
from torch import nn, optim

import casckpt
from tests.helpers.resuming import resume, save, train


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Meter:
    def __init__(self, total=0.0, squash=math.tanh):
        self.total, self.squash = total, squash


def test_helpers_come_back_shared_and_functions_stay_the_templates(tmp_path):
    meter = Meter(2.5)
    save(tmp_path, {"holder": Holder(first=meter, again=meter)})
    state = resume(tmp_path, {"holder": Holder(first=Meter(squash=math.sin), again=None)})["holder"].state
    assert state["first"] is state["again"]
    assert (type(state["first"]), state["first"].total, state["first"].squash) == (Meter, 2.5, math.sin)


@dataclasses.dataclass
class Score:
    loss: float


def test_records_come_back_where_the_template_has_none(tmp_path):
    saved = {"best": Score(0.5), "history": [Score(2.0), Score(0.5)]}
    save(tmp_path, saved)
    assert resume(tmp_path, {"best": None, "history": []}) == saved


class Pairs(collections.abc.Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda n, kind=kind: kind({"a": n}) for kind in (collections.UserDict, types.MappingProxyType, Pairs)),
        lambda n: collections.ChainMap({"a": n}, {"b": 2}),
        lambda n: collections.UserList(range(n)),
    ],
)
def test_any_mapping_or_sequence(tmp_path, make):
    save(tmp_path, {"items": make(3)})
    template = make(1)
    resumed = resume(tmp_path, {"items": template})["items"]
    assert type(resumed) is type(template) and resumed == make(3)
    assert (resumed is template) == hasattr(template, "clear")


class Faulty(Holder):
    def state_dict(self):
        raise AttributeError("no cursor")


class Unlistable(Pairs):
    def __iter__(self):
        raise ValueError("closed")


def test_an_exception_from_the_users_object_names_its_path(tmp_path):
    with pytest.raises(casckpt.CasckptError, match=r"state\['data'\]\[0\].*AttributeError: no cursor"):
        save(tmp_path, {"data": [Faulty()]})
    save(tmp_path, {"data": [{"a": 1}]})
    with pytest.raises(casckpt.CasckptError, match=r"data\.0 .*ValueError: closed") as raised:
        resume(tmp_path, {"data": [Unlistable({})]})
    assert not isinstance(raised.value, casckpt.DamagedError)


class Unmakeable(Pairs):
    def __init__(self, name, items):
        super().__init__(items)


def stepped_with(helper):
    model = nn.Linear(64, 1)
    state = {"model": model, "optimizer": optim.Adam(model.parameters())}
    train(state, 1)
    state["optimizer"].state[state["model"].weight]["helper"] = helper
    return state


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_in_an_optimizers_state_is_made_again(tmp_path, make):
    save(tmp_path, stepped_with(make(1)))
    state = stepped_with(None)
    state["optimizer"].state.clear()
    resume(tmp_path, state)
    assert state["optimizer"].state[state["model"].weight]["helper"].random() == make(1).random()


class Sealed(Pairs):
    def __getitem__(self, key):
        raise OSError("it is closed")

    def __contains__(self, key):
        return True


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"items": Unmakeable("name", {"a": 1})}, r"state\['items'\]: it could not be resumed"),
        (lambda: {"items": Sealed({"a": 1})}, r"state\['items'\]\['a'\]: reading it raised OSError"),
        (lambda: {"buffer": collections.deque([collections.UserDict(reward=1)])}, "UserDict would not come back"),
        (lambda: {"buffer": collections.deque([nn.Linear(1, 1)])}, "Linear would not come back"),
        (lambda: stepped_with(math.tanh), r"\['helper'\].*would not come back"),
    ],
)
def test_the_first_save_refuses_what_could_not_come_back(tmp_path, make, message):
    with casckpt.Run(tmp_path) as run:
        with pytest.raises(casckpt.CasckptError, match=message):
            run.save(1, make())
        assert run.steps() == []


def test_an_item_that_cannot_be_read_at_a_later_save_does_not_cost_the_step(tmp_path):
    with casckpt.Run(tmp_path) as run:
        run.save(1, {"epoch": 1, "items": Pairs({"a": 1})})
        with pytest.raises(casckpt.CasckptError, match=r"step 2 is saved, but without state\['items'\]\['a'\]"):
            run.save(2, {"epoch": 2, "items": Sealed({"a": 1})})
        assert run.load()["epoch"] == 2


class Window(Meter):
    """With `__iter__`, it is not made from a checkpoint's word alone."""

    def __iter__(self):
        return iter([self.total])


def test_a_helper_that_needs_a_template_is_refused_only_if_it_was_not_there_from_the_start(tmp_path):
    for start in (0, 1):
        holder = Holder(window=Window())
        with casckpt.Run(tmp_path / "built") as run:
            assert run.resume({"holder": holder}) == holder.state["window"].total == start
            holder.state["window"].total += 1
            run.save(start + 1, {"holder": holder})
    holder = Holder()
    with casckpt.Run(tmp_path / "later") as run:
        run.resume({"holder": holder})
        holder.state["window"] = Window()
        with pytest.raises(casckpt.CasckptError, match="Window could not be made again"):
            run.save(1, {"holder": holder})


def test_local_classes_namespaces_paths_and_enum_keys_come_back_where_the_template_has_none(tmp_path):
    @dataclasses.dataclass
    class Transition:
        reward: float

    Move, Pair = enum.Enum("Move", "LEFT RIGHT"), collections.namedtuple("Pair", "a b")
    items = [Transition(1.0), Pair(1, 2), Move.LEFT, types.SimpleNamespace(a=1), argparse.Namespace(b=2), tmp_path]
    saved = {
        "buffer": collections.deque(items),
        "values": collections.defaultdict(float, {((0, 1), Move.LEFT): 0.5, "plain": 1.0}),
        "counts": {Move.LEFT: 1, Move.RIGHT: 2},
        "seen": {tmp_path},
        "best": {Move.RIGHT: [1]},
    }
    save(tmp_path, saved)
    empty = {"buffer": collections.deque(), "values": collections.defaultdict(float), "seen": set(), "best": None}
    state = resume(tmp_path, empty | {"counts": {Move.RIGHT: 0}})
    assert state == saved and type(state["buffer"][1]) is Pair
    assert casckpt.Store(tmp_path).load()["counts"] == {1: 1, 2: 2}


@pytest.mark.parametrize(
    ("helper", "message"), [(Meter(squash=None), "could not be made again"), (threading.Lock(), "not data")]
)
def test_a_helper_that_could_not_come_back_is_refused(tmp_path, helper, message):
    with pytest.raises(casckpt.CasckptError, match=rf"\['helper'\].*{message}"):
        save(tmp_path, stepped_with(helper))

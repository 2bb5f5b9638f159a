"""Containers of over a thousand items, which are stored column by column."""

import argparse
import collections
import random

import numpy as np
import pytest

import casckpt
from tests.helpers.runs import size_of
from tests.helpers.second_reader import SecondReader

Transition = collections.namedtuple("Transition", "state action reward following info")
COUNT = 1100


def transitions(make=Transition):
    states = list(np.random.default_rng(0).random((COUNT + 1, 4), np.float32))
    return [make(states[n], n % 3, np.float32(n), states[n + 1], {"done": n % 7 == 0}) for n in range(COUNT)]


def random_value(rng, depth=0):
    makers = [
        *(lambda: None, lambda: rng.random() < 0.5, rng.random, lambda: rng.randrange(-5, 2**64), lambda: "é\ud800"),
        *(lambda: b"\0", lambda: -0.0, lambda: np.int16(rng.randrange(9)), lambda: np.full(rng.randrange(1, 3), 0.5)),
    ]
    if depth < 2:
        items = lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]  # noqa: E731
        makers += [items, lambda: tuple(items()), lambda: dict(zip("ab", items(), strict=False))]
    return rng.choice(makers)()


def mixed():
    rng = random.Random(0)
    return [random_value(rng) for _ in range(COUNT)]


PACKED = {
    "numbers": lambda: list(range(COUNT)),
    "tuple": lambda: tuple(map(float, range(COUNT))),
    "set": lambda: set(range(COUNT)),
    "counts": lambda: {f"word {n}": n for n in range(COUNT)},
    "history": lambda: [{"step": n, "loss": 1 / (n + 1)} for n in range(COUNT)],
    "ragged": lambda: [list(range(n % 5)) for n in range(COUNT)],
    "transitions": lambda: transitions(lambda *fields: fields),
    "mixed": mixed,
}
IRREGULAR = {
    "huge integer": lambda: [*range(COUNT), 2**70],
    "complex": lambda: [*range(COUNT), 1j],
    "tuple keys": lambda: {(n, n): n for n in range(COUNT)},
    "named arrays": lambda: {str(n): np.full(2, n) for n in range(COUNT)},
}


def described(value):
    """Plain data that differs wherever a type, a value or an order does. `repr` takes too long for many arrays."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), list(map(described, value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(described, value))
    return repr(value)


def save(folder, state):
    with casckpt.Run(folder) as run:
        run.save(1, state)


def resume(folder, state):
    with casckpt.Run(folder) as run:
        run.resume(state)
    return state


@pytest.mark.parametrize("name", PACKED | IRREGULAR)
def test_every_value_and_type_comes_back(tmp_path, name):
    saved = (PACKED | IRREGULAR)[name]()
    save(tmp_path, {"items": saved})
    reader = SecondReader(tmp_path)
    by_the_manual = reader.tree(reader.manifests("main")[0].body)
    assert ("packed" in reader.kinds) == (name in PACKED)
    for state in (casckpt.Store(tmp_path).load(), resume(tmp_path, {"items": type(saved)()}), by_the_manual):
        assert described(state["items"]) == described(saved)


def test_a_replay_buffer_resumes_into_an_empty_deque_with_its_class_and_ties(tmp_path):
    saved = collections.deque(transitions(), maxlen=COUNT)
    save(tmp_path, {"buffer": saved})
    buffer = resume(tmp_path, {"buffer": collections.deque(maxlen=COUNT)})["buffer"]
    assert described(buffer) == described(saved) and buffer.maxlen == COUNT
    assert buffer[0].following is buffer[1].state
    reader = SecondReader(tmp_path)
    for state in (casckpt.Store(tmp_path).load(), reader.tree(reader.manifests("main")[0].body)):
        assert repr(state["buffer"][5]) == repr(saved[5]._asdict())


def test_many_namespaces_are_stored_item_by_item(tmp_path):
    saved = {"trials": [argparse.Namespace(rate=n) for n in range(COUNT)]}
    save(tmp_path, saved)
    assert resume(tmp_path, {"trials": []}) == saved


def test_an_unchanged_container_is_stored_once(tmp_path):
    state = {"order": random.Random(0).sample(range(10**9), 50_000)}
    save(tmp_path, state)
    first = size_of(tmp_path)
    with casckpt.Run(tmp_path) as run:
        run.save(run.resume(state) + 1, state)
    assert size_of(tmp_path) < 1.2 * first


def test_an_export_has_the_arrays_and_no_columns(tmp_path):
    from safetensors.numpy import load_file

    save(tmp_path / "store", {"model": {"w": np.ones(3), "order": list(range(COUNT)), "seen": transitions()}})
    casckpt.Store(tmp_path / "store").export("latest", tmp_path / "out")
    names = set(load_file(tmp_path / "out/model.safetensors"))
    assert len(names) == 1 + 3 * COUNT and {name.partition(".")[0] for name in names} == {"w", "seen"}

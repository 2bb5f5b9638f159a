"""Starting from a step that does not quite fit: `load_into` casts floats, and `only` leaves paths out."""

import numpy as np
import pytest
import torch

from casckpt import NotFoundError, Remote, Run, Store
from tests.helpers.models import advance, assert_same, training


def saved(folder, state, **options):
    with Run(folder, **options) as run:
        run.save(1, state)
    return Store(folder)


def classifier(classes, seed, head="head"):
    torch.manual_seed(seed)
    return torch.nn.ModuleDict({"body": torch.nn.Linear(700, 800), head: torch.nn.Linear(800, classes)})


def copy_of(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.bfloat16, torch.float16)],
)
def test_load_into_casts_as_torch_does_and_resume_does_not(tmp_path, source, target):
    model, fresh = classifier(3, 0).to(source), classifier(3, 1).to(target)
    store = saved(tmp_path, {"model": model, "mean": np.full(3, 0.1), "count": torch.tensor(5)})
    state = {"model": fresh, "mean": np.zeros(3, "f4"), "count": torch.tensor(0)}
    with Run(tmp_path) as run, pytest.raises(ValueError, match="has dtype"):
        run.resume(state)
    store.load_into(state)
    assert_same(copy_of(fresh), copy_of(model.to(target)))
    assert state["mean"].dtype == "f4" and state["mean"][0] == np.float32(0.1) and state["count"] == 5


@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_a_tied_tensor_loads_into_several_dtypes(tmp_path, monkeypatch, is_short_of_memory):
    weight = torch.randn(100, 30)
    dtypes = {"same": torch.float32, "narrow": torch.bfloat16, "half": torch.float16, "wide": torch.float64}
    saved(tmp_path / "s", dict.fromkeys(dtypes, weight))
    if is_short_of_memory:
        monkeypatch.setattr("casckpt._state.tensor_reader.fits", lambda size: size < 1000)
    state = {name: torch.zeros(100, 30, dtype=dtype) for name, dtype in dtypes.items()}
    Store(tmp_path / "s", cache=tmp_path / "cache").load_into(state)
    assert_same(state, {name: weight.to(dtype) for name, dtype in dtypes.items()})


@pytest.mark.parametrize("dtype", [torch.int32, torch.float8_e4m3fn])
def test_integers_and_8_bit_floats_are_not_cast(tmp_path, dtype):
    with pytest.raises(ValueError, match="has dtype"):
        saved(tmp_path, {"w": torch.ones(4)}).load_into({"w": torch.zeros(4).to(dtype)})


@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_an_overflow_is_refused_before_anything_changes(tmp_path, monkeypatch, is_short_of_memory):
    model, fresh = classifier(3, 0), classifier(3, 1).half()
    model.head.weight.data[-1, -1] = 1e6
    saved(tmp_path / "s", {"model": model})
    before = copy_of(fresh)
    if is_short_of_memory:
        monkeypatch.setattr("casckpt._state.tensor_reader.fits", lambda size: size < 1000)
    with pytest.raises(ValueError, match=r"head\.weight' holds 1e\+06, which is past the range of float16.*`only`$"):
        Store(tmp_path / "s", cache=tmp_path / "cache" if is_short_of_memory else None).load_into({"model": fresh})
    assert_same(copy_of(fresh), before)


def test_a_mask_of_the_lowest_float_stays_finite(tmp_path):
    state = {"mask": torch.zeros(2, dtype=torch.bfloat16)}
    saved(tmp_path, {"mask": torch.tensor([torch.finfo(torch.float32).min, -torch.inf])}).load_into(state)
    assert state["mask"].tolist() == [torch.finfo(torch.bfloat16).min, -torch.inf]


@pytest.mark.parametrize("only", [["model", "!model.head"], "!model/head", ["!*.head", "model"]])
@pytest.mark.parametrize("method", ["load_into", "resume"])
def test_a_resized_head_is_left_out(tmp_path, method, only):
    model, fresh = classifier(3, 0), classifier(5, 1)
    store, head = saved(tmp_path, {"model": model}), copy_of(fresh.head)
    with Run(tmp_path) as run:
        getattr(store if method == "load_into" else run, method)({"model": fresh}, only=only)
    assert_same(copy_of(fresh.body), copy_of(model.body))
    assert_same(copy_of(fresh.head), head)


def test_a_head_under_another_name_and_a_misspelt_one(tmp_path):
    store, state = saved(tmp_path, {"model": classifier(3, 0)}), {"model": classifier(3, 1, head="score")}
    with pytest.raises(ValueError, match=r"model\.score\.weight is not in the checkpoint"):
        store.load_into(state, only=["model", "!model.head"])
    assert store.load_into(state, only=["model", "!model.head", "!model.score"]) == 1
    for call in (store.load, lambda only: store.load_into(state, only=only)):
        with pytest.raises(NotFoundError, match=r"'!model\.haed' leaves nothing out"):
            call(only=["model", "!model.haed"])
    with pytest.raises(ValueError, match="expected a path"):
        store.load(only="!")


def test_containers_keep_what_is_left_out(tmp_path):
    store = saved(tmp_path, {"tree": {"a": 1, "b": 2, "items": [1, 2, 3]}, "log": list(range(5000))})
    state = {"tree": {"a": 0, "b": 0, "items": [0, 0, 0]}, "other": {"new": 7}}
    store.load_into(state, only=["tree", "!tree.b", "!tree.items.1"])
    assert state == {"tree": {"a": 1, "b": 0, "items": [1, 0, 3]}, "other": {"new": 7}}
    state = {"tree": {"a": 0, "b": 0, "items": [0, 0, 0], "new": 7}}
    store.load_into(state, only=["tree", "!tree.new"])
    assert state == {"tree": {"a": 1, "b": 2, "items": [1, 2, 3], "new": 7}}
    assert store.load(only=["!log", "!tree.items"]) == {"tree": {"a": 1, "b": 2}}
    with pytest.raises(ValueError, match="stored as a whole"):
        store.load(only="!log.3")


def test_a_glob_that_leaves_out_weights_does_not_split_the_optimizer(tmp_path):
    state, fresh = advance(training(0), range(2)), training(1)
    store = saved(tmp_path, state)
    store.load_into(fresh, only="!*.running_mean")
    assert_same(fresh["optimizer"].state_dict()["state"], state["optimizer"].state_dict()["state"])
    assert not fresh["model"][1].running_mean.any()
    with pytest.raises(ValueError, match="can only be restored whole"):
        store.load_into(fresh, only="!optimizer.state.0")


@pytest.mark.filterwarnings("ignore:.*leaves nothing out")
def test_a_copy_without_a_path_serves_only_those_who_do_without_it(tmp_path):
    only, state = ["model", "!model.head"], {"model": classifier(3, 0), "step": 1}
    saved(tmp_path / "s", state, remotes=[Remote(tmp_path / "r", only=only)])
    remote = Store(tmp_path / "r")
    for wanted in (only, "model.body"):
        assert sorted(remote.load(only=wanted)["model"]) == ["body.bias", "body.weight"]
    with pytest.raises(NotFoundError, match="partial copy"):
        remote.load(only="model")
    with pytest.raises(ValueError, match=r"only='!model\.haed' matches nothing"):
        saved(tmp_path / "t", state, remotes=[Remote(tmp_path / "u", only="!model.haed")])
